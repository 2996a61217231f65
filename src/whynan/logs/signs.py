"""What a log says beside its losses: the set-up, the loss scaler's messages and errors."""

import re
from dataclasses import dataclass, field

from whynan.logs.fields import Line
from whynan.logs.numerals import NUMBER, number

_ON = r"""['"]?\s*[:=.]*\s*(?:true|1)\b"""
_SIGNS = {
    "half": rf"\b(?:fp16|amp|half|use_amp){_ON}|--(?:fp16|amp)\b(?![-_= ]+false)|\bapex\b|mixed_float16|16-mixed"
    r"|(?<!b)float16\b|amp: (?:checks passed|running)|using (?:native )?16bit|ampoptimwrapper|precision=16\b",
    "half_off": r"tensor cores are disabled until|cudnn_half ?= ?0",
    "tensor_cores": r"tensor cores are used",
    "several_devices": r"\bdevice[1-9] _cuda|\bcuda:[1-9] \(|world[_ ]size\W{1,40}(?:[2-9]|[1-9]\d)|\[rank ?[1-9]"
    r"|gpus\W{1,4}\d,\s?\d|\b(?:[2-9]|\d\d) gpus\b|\bsyncing\.\.\.|\b(?:distributed)?dataparallel\b"
    r"|number of devices: [2-9]",
    "card_error": r"\bxid\b.{0,40}\d|uncorrectable ecc|ecc error|fallen off the bus",
    "bad_labels": r"wrong annotation|can't open label file|ignoring corrupt|non-normalized or out of bounds",
    "checkpoint": r"loading weights from|resum(?:ing|ed) (?:training )?from|load(?:ing|ed)? checkpoint"
    r"|restoring (?:parameters|states) from",
}
_SIGN = re.compile("|".join(f"(?P<{name}>{pattern})" for name, pattern in _SIGNS.items()))
_ABORT = re.compile(
    r"loss became infinite or nan|losstensor is inf or nan|model diverged with loss = nan|nanlossduringtraining"
    r"|(?:nan|non-finite|infinite) loss(?: detected)?, (?:ending|stopping|exiting)|invalid loss, terminating"
    r"|loss is (?:nan|-?inf), stop|loss become infinite or nan"
    r"|(?:found|unexpected result) (?:nan|inf).{0,60}(?:loss|grad)"
    r"|returned nan values in its|tensor had (?:nan|inf)|gradients are nan/inf|nan in summary histogram"
    r"|(?:error|exception|warning)\W.{0,60}(?:\bloss (?:is|was|became) (?:nan|inf|not finite)\b|\bnan loss\b"
    r"|\bnan (?:or inf )?(?:detected|encountered|found) in (?:the )?loss)|^(?:nan|inf) loss (?:detected|encountered)"
)
_OVERFLOW = re.compile(r"overflow(?:!| detected|\. +skipping)")
_NEW_SCALE = re.compile(rf"(?:reducing(?: loss scale)? to|loss scale to:?) ({NUMBER})")
_TRIED_SCALE = re.compile(rf"loss scale: ({NUMBER})")
_SCALE_EXHAUSTED = re.compile(r"loss scale already at minimum|minimum loss scale reached")
_SOURCE_CODE = re.compile(r"""(?:raise|assert|print|if|logg\w+\.\w+)\b[ (]|f?["']|#""")
_LOW_SCALE = 8  # scalers start at 128 or far above
_MOST_BANNER_LINES = 1500
_LONGEST_BANNER_LINE = 400


@dataclass
class Scaler:
    """A run of overflows in which the scale never rose."""

    first: Line | None = None
    last: Line | None = None
    first_step: int | None = None
    length: int = 0
    scale: float | None = None
    exhausted: Line | None = None

    def overflowed(self, line: Line, scale: float | None, step: int | None) -> None:
        if self.first is None or (scale is not None and self.scale is not None and scale > self.scale):
            self.first, self.first_step, self.length = line, step, 0
        # Each rank repeats the message, so one scale counts once, unless it can fall no further.
        self.length += scale is None or scale != self.scale or scale <= 1
        self.last, self.scale = line, scale

    @property
    def collapsed(self) -> bool:
        return bool(self.exhausted) or (self.length >= 3 and self.scale is not None and self.scale <= _LOW_SCALE)


@dataclass
class Signs:
    seen: dict[str, Line] = field(default_factory=dict)
    scaler: Scaler = field(default_factory=Scaler)
    banner: list[str] = field(default_factory=list)

    def read(self, line: Line, lowered: str, step: int | None) -> None:
        for found in _SIGN.finditer(lowered):
            self.seen.setdefault(str(found.lastgroup), line)
        if len(self.banner) < _MOST_BANNER_LINES or ("xid" in lowered and len(self.banner) < 2 * _MOST_BANNER_LINES):
            self.banner.append(line.text[:_LONGEST_BANNER_LINE])
        if _SCALE_EXHAUSTED.search(lowered):
            self.scaler.exhausted = line
        elif is_overflow(lowered):
            scale = _NEW_SCALE.search(lowered) or _TRIED_SCALE.search(lowered)
            self.scaler.overflowed(line, number(scale[1]) if scale else None, step)


def is_overflow(lowered: str) -> bool:
    return "overflow" in lowered and bool(_OVERFLOW.search(lowered))


def is_abort(lowered: str) -> bool:
    """The trainer's own word that it met a NaN, and not the source line that a traceback quotes."""
    if not (
        "nan" in lowered or "finite" in lowered or "invalid" in lowered or "inf," in lowered or "had inf" in lowered
    ):
        return False
    return bool(_ABORT.search(lowered)) and not is_source_code(lowered)


def is_source_code(lowered: str) -> bool:
    return bool(_SOURCE_CODE.match(lowered))
