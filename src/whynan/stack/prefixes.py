"""What launchers and CI systems put before each line: a time, and the name of the task or host that wrote it."""

import re
from collections import Counter
from itertools import pairwise

_CLOCK = r"\d\d:\d\d:\d\d(?:[.,]\d{1,9})?"
_DATE_AND_CLOCK = rf"(?:(?:\d{{4}}-)?\d\d-\d\d[T ])?{_CLOCK}(?:Z|[+-]\d\d:?\d\d)?"
# The stream as GitLab and Kubernetes mark it, or a logger's separator.
_AFTER_CLOCK = r" \d\d[OE]\+?| std(?:out|err) [FP]|:| [-|](?= +(?:[\w.]+ [-|] )?(?:INFO|DEBUG|WARN))"
_STAMP_FORMS = (
    rf"(?:[^\t]{{1,100}}\t[^\t]{{1,200}}\t\ufeff?)(?={_DATE_AND_CLOCK} )",  # gh run view --log
    rf"{_DATE_AND_CLOCK}(?:{_AFTER_CLOCK})?(?: |$)",
    rf"\[[^\]]{{0,30}}{_CLOCK}[^\]]{{0,60}}\]:?",
    rf"[a-z]{{3}} +\d\d? {_CLOCK} \S+ \S+:(?: |$)",  # syslog
    r"\[ *\d+\.\d+\]",  # dmesg
    r"#\d+ \d+\.\d+(?: |$)",  # docker build
    r"Step #\d+(?: - \"[^\"]{1,60}\")?:",  # Cloud Build
    r"(?:[\w.]{1,60} [-|] )?(?:INFO|DEBUG)(?::[\w.]{1,60}:|:| +- | )",  # Python's logging
)
_STAMPS = re.compile(rf"(?:[> \ufeff]*(?:{'|'.join(_STAMP_FORMS)})){{0,4}}[> \ufeff]*", re.IGNORECASE)
_LABEL = re.compile(
    r"(?P<colon>\w[\w.@-]{0,80}):(?:\s|$)"  # srun --label, pdsh, clush
    r"|(?P<bar>\w[\w.-]{0,80}) +\|(?: |$)"  # docker compose
    r"|\[(?P<square>[\w ,./:@-]{1,120})\](?:<std(?:out|err)>:|:| |$)"  # torchrun, mpirun, kubectl
    r"|\((?P<round>[^()]{0,80}pid=\d+[^()]{0,40})\)",  # Ray
    re.IGNORECASE,
)
# These begin lines in the same way, and are part of what the line says.
_KEYS = re.compile(r"NVRM|name|GPU|OS|\D*(?:cuda|cudnn|torch|tensorflow|jax|driver|version)\D*", re.IGNORECASE)
_MOST_NESTED = 3


def by_writer(lines: list[str]) -> dict[str, list[str]]:
    """The bare lines of each task or host, which a launcher interleaves. Those with no label are under ""."""
    writers = [""] * len(lines)
    for _ in range(_MOST_NESTED):
        lines = [_STAMPS.sub("", line, count=1) for line in lines]
        labels = _labels(lines)
        if not any(labels):
            break
        writers = [writer or (_name(label) if label else "") for writer, label in zip(writers, labels, strict=True)]
        lines = [line[label.end() :] if label else line for line, label in zip(lines, labels, strict=True)]
    grouped: dict[str, list[str]] = {}
    for writer, line in zip(writers, lines, strict=True):
        grouped.setdefault(writer, []).append(line)
    return grouped


def _labels(lines: list[str]) -> list[re.Match[str] | None]:
    """A plain word before a colon is usually a key. It names a host only if it keeps coming back."""
    found = [_LABEL.match(line) for line in lines]
    names = [_name(label) if label else "" for label in found]
    repeated = {name for name, following in pairwise(names) if name == following}
    repeated |= {name for name, count in Counter(names).items() if count >= max(3, len(lines) / 5)}

    def is_writer(label: re.Match[str], name: str) -> bool:
        if label.lastgroup == "bar":  # conda's tables have such a bar too
            return name in repeated
        return any(map(str.isdigit, name)) or (name in repeated and not _KEYS.fullmatch(name))

    return [label if label and is_writer(label, name) else None for label, name in zip(found, names, strict=True)]


def _name(label: re.Match[str]) -> str:
    return label[label.lastgroup or 0]
