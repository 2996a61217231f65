"""Read a stack from whatever a user pasted: tools' output, start-up lines, and the prose around them."""

import re
from functools import cache

from whynan.base.text import without_escapes
from whynan.stack import prefixes, smi
from whynan.stack.facts import capability_of
from whynan.stack.model import Gpu, Stack, Trust
from whynan.stack.rulebook import load

_SHORTHANDS = {"VERSION": r"\d{1,6}(?:\.\d{1,6}){0,3}", "IS": r"(?: ?==? ?| | ?\| ?|-(?=\d+\.\d+\.\d))"}
_MOST_GPUS = 64
_LONGEST_VALUE = 1000
_NAME = r"(?P<name>[a-z][\w .()/-]{1,60}?)"
_CAPABILITY = r"(?P<major>\d\d?)\.(?P<minor>\d)"
_PACKED = r"(?P<major>\d\d?)(?P<minor>\d)"
_GPU_LINES = [
    re.compile(pattern, re.IGNORECASE | re.MULTILINE)
    for pattern in (
        # collect_env, nvidia-smi -L and MMEngine
        rf"\bGPU (?P<place>\d\d?(?:,\d\d?){{0,63}}): {_NAME}(?= \(UUID| \(arch|Nvidia driver| ?GPU \d+:|$)",
        rf"GPU models and configuration: (?!GPU \d|Could not){_NAME}(?=Nvidia driver|$)",
        # TensorFlow
        rf"device: (?P<place>\d+), name: {_NAME}, pci bus id: [\w:.]{{1,20}}(?:, compute capability: {_CAPABILITY})?",
        rf"device \((?P<place>\d+)\): {_NAME}, Compute Capability {_CAPABILITY}",
        rf"\bname: {_NAME} computeCapability: {_CAPABILITY}",
        rf"\bname: {_NAME}\smajor: (?P<major>\d\d?) minor: (?P<minor>\d)",
        # Darknet
        rf"(?:(?P<place>\d\d?) : )?compute_capability = {_PACKED}0, cudnn_half = \d(?:, GPU: {_NAME}$)?",
        rf"=> (?P<place>\d\d?): {_NAME} \[#{_CAPABILITY}\]",
        # PyTorch's warnings, and Ultralytics
        rf"(?:^|: ){_NAME} with CUDA capability sm_{_PACKED}\b",
        rf"Found GPU(?P<place>\d\d?) {_NAME} which is of (?:cuda|compute) capability (?:\(CC\) )?{_CAPABILITY}",
        rf"\bCUDA:(?P<place>\d\d?) \({_NAME}, [\d.]+Mi?B\)",
    )
]
_CARD_NAME = re.compile(r"(?i:NVIDIA|GeForce|Tesla|Quadro|TITAN|AMD|Radeon|\b(?:[RG]TX ?|[AHLTV])\d)|\b[A-Z]+ ?\d")
_GPU_IN_PROSE = re.compile(
    r"\b(?:(?:Quadro |GTX )?(?:[RG]TX|Tesla|Quadro|TITAN|NVIDIA)[ -]?(?:PRO )?"
    r"(?:[A-Z]?\d{1,4}M?|RTX|Xp?|V)(?: ?Ti| Ada)?"
    r"|[AVH]100|G?[HB]200|MI2[015]0X?|RX ?7\d00)\b",
    re.IGNORECASE,
)


def texts_by_writer(text: str) -> dict[str, str]:
    """Without the quoting, emphasis and prefixes that a forum, an e-mail or a launcher adds."""
    lines = without_escapes(text).replace("**", "").replace("`", "").splitlines()
    return {writer: "\n".join(own) for writer, own in prefixes.by_writer(lines).items()}


def read(text: str) -> Stack:
    # Pasting changes the spacing, so none is relied on.
    lines = (" ".join(line.split()) for line in smi.with_commas(text.splitlines()))
    text = "\n".join(filter(None, lines))
    stack = Stack(gpus=_gpus(text), text=text)
    for fact, trust, pattern, value in _readings():
        for found in pattern.finditer(text):
            stack.note(fact, value or found[1][:_LONGEST_VALUE], trust)
    return stack


@cache
def _readings() -> list[tuple[str, Trust, re.Pattern[str], str | None]]:
    readings = []
    for fact, trust, pattern, *value in load("readings.toml")["readings"]:
        for shorthand, meaning in _SHORTHANDS.items():
            pattern = pattern.replace(shorthand, meaning)
        readings.append((fact, Trust[trust.upper()], re.compile(pattern, re.IGNORECASE), value[0] if value else None))
    return readings


def _gpus(text: str) -> list[Gpu]:
    """Each tool lists the same cards again, so the longest list counts, and others add only what it lacks."""
    lists = [_distinct(gpus) for gpus in (*smi.read_gpus(text), *(_listed(line, text) for line in _GPU_LINES))]
    gpus, *others = sorted(lists, key=len, reverse=True)
    for other in others:
        for position, gpu in enumerate(other):
            twins = [known for known in gpus if _is_same_model(known, gpu)]
            if not twins:
                gpus.append(gpu)
                continue
            for twin in twins:
                twin.name = max(twin.name or "", gpu.name or "", key=_informativeness) or None
                twin.capability = twin.capability or gpu.capability
            if any(gpu.signs.values()):
                # Tools number the cards in different ways, so a sign keeps the place that its own tool gave.
                twin = twins[min(position, len(twins) - 1)]
                twin.signs, twin.place = twin.signs | gpu.signs, gpu.place or twin.place
    if not any(map(capability_of, gpus)):
        named = [Gpu(found[0], trust=Trust.MENTIONED) for found in _GPU_IN_PROSE.finditer(text)]
        gpus += [gpu for gpu in _distinct(named) if capability_of(gpu) or (not gpus and _is_amd(gpu))]
    return gpus[:_MOST_GPUS]


def _listed(line: re.Pattern[str], text: str) -> list[Gpu]:
    gpus = []
    for found in line.finditer(text):
        fields = found.groupdict()
        capability = fields.get("major") and f"{fields['major']}.{fields['minor']}"
        is_card = capability or _CARD_NAME.search(fields["name"])
        if is_card:
            gpus += [Gpu(fields["name"], capability, place or None) for place in (fields.get("place") or "").split(",")]
    return gpus


def _distinct(gpus: list[Gpu]) -> list[Gpu]:
    """A card that is printed again counts once, with the highest of each reading."""
    distinct: dict[tuple[str | None, str], Gpu] = {}
    for gpu in gpus:
        first = distinct.setdefault((gpu.place, (gpu.name or "").lower()), gpu)
        first.signs = {sign: max(first.signs.get(sign, 0), gpu.signs.get(sign, 0)) for sign in first.signs | gpu.signs}
    return list(distinct.values())[:_MOST_GPUS]


def _is_same_model(one: Gpu, other: Gpu) -> bool:
    names = [(gpu.name or "").lower().removeprefix("nvidia ").rstrip(". ") for gpu in (one, other)]
    shorter, longer = sorted(names, key=len)
    return longer.startswith(shorter) and len({one.capability, other.capability} - {None}) < 2


def _informativeness(name: str) -> tuple[bool, int]:
    return bool(name) and not name.endswith("..."), len(name)


def _is_amd(gpu: Gpu) -> bool:
    return (gpu.name or "").upper().startswith(("MI", "RX"))
