"""The ways in which a number is written, NaN and infinity above all."""

import math
import re

# Windows prints -nan(ind) and 1.#QNAN, which it rounds to 1.#QO or 1.$. PaddleOCR pads to nanxxx, YAML has .nan,
# Julia NaN32 and a spreadsheet #NUM!. `nanms` is a timer.
NOT_FINITE = (
    r"(?:(?:[.qs]?nan(?:x+|\(\w{1,18}\)|[fq]0?|16|32)?|\.?inf(?:inity|x+|f0?|16|32)?|1\.#[a-z\d]{1,20})(?![a-z_])"
    r"|1\.\$|∞|#num!|#div/0!)"
)
NUMBER = rf"[-+]?(?:{NOT_FINITE}|(?:\d+(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?)"
_HINT = re.compile(r"nan|inf(?!o)|[#$∞]")
_ALONE = re.compile(rf"(?<![\w.]){NUMBER}")
_TENSOR = re.compile(
    r"(?<![\w.])(?:[a-z.]{0,16}(?:tensor|array|float\d\d)\(((?:[^()]|\([^()]{0,40}\)){1,300})\)"
    r"|<tf\.tensor:([^<>]{1,300})>)"
)
_ATTRIBUTE = re.compile(r"\b(?:shape|dtype|device|place|grad_fn)=(?:\([^)]*\)|\[[^\]]*\]|[^,]*)")
_LIST = re.compile(rf"(?:(?<=[:=])|(?<=loss)|(?<=losses)) ?\[ *({NUMBER}(?:[, ]+{NUMBER}){{1,30}}) *\]")
_FIRST_RECORD = re.compile(r"\binf ?(?:-+>|→) ?(?=-?\d)")  # early stopping's `inf --> 0.51`
_NULL_IN_LIST = re.compile(r"(?<=\d,) ?(?:null|none)(?=[,\]])")


def number(text: str) -> float:
    try:
        return float(text.replace(",", ""))
    except ValueError:
        return math.inf if "inf" in text or "∞" in text else math.nan


def may_hold_nan(lowered: str) -> bool:
    """A quick test that spares most lines the slow ones."""
    return bool(_HINT.search(lowered))


def unwrapped(lowered: str) -> str:
    """The line with each printed tensor, and each list that holds a NaN, made one number."""
    if "tensor" in lowered or "array(" in lowered or "float" in lowered:
        lowered = _TENSOR.sub(lambda found: _worst(_ATTRIBUTE.sub("", found[1] or found[2])) or found[0], lowered)
    if "inf" in lowered:
        lowered = _FIRST_RECORD.sub("", lowered)
    if 'loss": [' in lowered or 'loss":[' in lowered:
        lowered = _NULL_IN_LIST.sub(" nan", lowered)
    if "[" in lowered and may_hold_nan(lowered):
        lowered = _LIST.sub(lambda found: f" {_worst(found[1])}" if may_hold_nan(found[1]) else found[0], lowered)
    return lowered


def _worst(text: str) -> str | None:
    return min(_ALONE.findall(text), key=lambda each: math.isfinite(number(each)), default=None)
