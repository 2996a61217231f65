"""What is known about one machine's stack, wherever it was read."""

import re
from dataclasses import dataclass, field
from enum import IntEnum

_CUDA_FACTS = ("cuda", "toolkit", "conda_cuda", "ceiling")
_CUDNN_FACTS = ("cudnn", "system_cudnn")
# Beyond this a text is a survey of environments, and more values decide nothing.
_MOST_VALUES = 4


class Trust(IntEnum):
    MENTIONED = 1
    INSTALLED = 2
    LOADED = 3


@dataclass
class Gpu:
    name: str | None = None
    capability: str | None = None
    # Its index or bus address.
    place: str | None = None
    signs: dict[str, int] = field(default_factory=dict)
    trust: Trust = Trust.LOADED


@dataclass
class Stack:
    gpus: list[Gpu] = field(default_factory=list)
    # Several values of one fact mean that a text describes several environments.
    values: dict[str, list[str]] = field(default_factory=dict)
    trust: dict[str, Trust] = field(default_factory=dict)
    # Messages that the rules may search.
    text: str = ""

    def note(self, fact: str, value: object, trust: Trust = Trust.LOADED) -> None:
        """The most trusted values win, and 10.1 takes the place of a plain 10."""
        if not value or trust < self.trust.get(fact, 0):
            return
        if trust > self.trust.get(fact, 0):
            self.values[fact], self.trust[fact] = [], trust
        new, known = _dotted(fact, str(value).rstrip(".-+")), self.values[fact]
        for index, old in enumerate(known):
            shorter, longer = sorted((old, new), key=len)
            if longer.startswith(shorter) and not longer[len(shorter) :][:1].isdigit():
                known[index] = longer
                return
        if len(known) < _MOST_VALUES:
            known.append(new)


def _dotted(fact: str, value: str) -> str:
    """Libraries also write a version as one number: CUDA 11020 and cu112, cuDNN 8800 and 90300."""
    if fact in _CUDA_FACTS:
        if re.fullmatch(r"\d{4,5}", value):
            return f"{int(value) // 1000}.{int(value) % 1000 // 10}"
        if re.fullmatch(r"[7-9]\d|1\d\d", value):
            return f"{value[:-1]}.{value[-1]}"
        return ".".join(value.split(".")[:2])
    if fact in _CUDNN_FACTS and (split := re.fullmatch(r"(9\d)\.(\d)(?:\.(\d\d?))?", value)):
        # PyTorch splits the number of cuDNN 9 as if it were that of 8, so 9.10.2 prints as 91.0.2.
        value = f"{split[1]}{split[2]}{int(split[3] or 0):02}"
    if fact in _CUDNN_FACTS and re.fullmatch(r"\d{4,6}", value):
        major, rest = divmod(int(value), 1000 if len(value) == 4 else 10000)
        return f"{major}.{rest // 100}.{rest % 100}"
    return value
