"""Signs of a NaN outside the losses that were understood. They keep a log from passing as healthy."""

import re
from typing import Literal

from whynan.logs.fields import is_held_out, role_of, words_of
from whynan.logs.numerals import NOT_FINITE, NUMBER, may_hold_nan

# Scores are 0/0 for a class with no samples, speeds divide by a time of zero, and records start at infinity.
_HARMLESS = re.compile(
    r"\b(?:[am]?acc\w*|top|\w*iou|m?a[pr][sml]?|prec|precision|recall|f|fscore|au(?:ro|pr)?c|dice|score|metrics?"
    r"|sensitivity|specificity|pearson\w*|spearman\w*|corr\w*|mcc|kappa|r|p?snr|ssim|fid|bleu|rouge\w*|[wc]er"
    r"|rew|rewards?|returns?|len|length|explained|success|rate|ratio|lr|grads?|gradients?|gnorm|scale"
    r"|eta|time|elapsed|remaining|left|ms|s|sec|speed|throughput|[wfisu]ps|mfu|t?flops|mem|memory"
    r"|best|min|max|lowest|prev|previous|from|patience|clip|limit|type|timeout|threshold)\b"
)
_RECORD = frozenset(("best", "lowest", "prev", "previous", "from"))
_BOUND = frozenset(("min", "max", "scale", "threshold"))
_AVERAGE = frozenset(("avg", "ave", "average", "mean", "ema", "running", "smooth", "smoothed", "median", "global"))
_VALUE = re.compile(rf"(?<![\w.])(?<![a-z][/-])({NUMBER})(?![a-z_]|\.[a-z]|/[a-z]{{4}})")
_NOT_FINITE = re.compile(rf"[-+]?{NOT_FINITE}")
_NAMES_A_COUNT = re.compile(r"""['"]? ?[:=]| (?:count|iterations|steps|batches|losses|values)\b""")
_LETTERS = re.compile(r"[^\W\d_]+")
_NAME = re.compile(r"[^\W\d_][\w/.@-]*")
_WORD_FOLLOWS = re.compile(r" [a-z]")
_LONGEST_LABEL = 60

_NAN_WORD = re.compile(r"(?<![\w/.-])(?:nans?|non-?finite|not (?:a )?(?:finite|number)|inf/nan|diverged)(?![\w-]|\.\w)")
_FLAG = re.compile(r"""\b(?:(?:is|has|found)_?)?(?:nan['"]?[:=] ?true|finite['"]?[:=] ?false)""")
_BAD_LOSS = re.compile(
    r"\b(?:inf|infinite|invalid|bad) loss\b|\bloss (?:is |was |became )?(?:invalid|infinite|diverged|exploded)"
)
_EVENT = re.compile(
    r"\b(?:skip|detect|found|encounter|occur|warn|ignor|discard|drop|restor|reload"
    r"|roll\w* ?back|abort|stop|exit|replac|diverged|got\b)"
)
_NO_EVENT = re.compile(
    r"\b(?:no|without|(?:found|skipped|with) 0) (?:nan|inf|non)|[,:|] 0 (?:nan|non)|\?"
    r"|\b(?:if|unless|whether|checking|enabled|disabled|passed|will be|set to|(?:stop|terminate) on|rows|columns)\b"
    r"|(?:nans?|finite|loss)[a-z/ ]{0,24}[:=] *(?:0|false|true|on|off)\b(?!\.\d*[1-9])"
)
_SKIP = re.compile(r"\bskip(?:ped|ping)?\b(?![a-z ]{0,16}[:=] *\d| (?:eval|val|sav|check))")

Report = Literal["loss", "nan", "skip"]


def is_doubtful(name: str, text: str) -> bool:
    """Whether a value that is not finite could be a loss, under a name that is not known as one."""
    words = words_of(name)
    if any("loss" in word for word in words):
        return _RECORD.isdisjoint(words) and ("inf" not in text or _BOUND.isdisjoint(words))
    if words == ["value"] or is_held_out(name) or _HARMLESS.search(" ".join(words)):
        return False
    # The perplexity of a large finite loss overflows.
    return not ("inf" in text and {"ppl", "perplexity"}.intersection(words))


def stray_names(lowered: str, understood: set[str]) -> list[str]:
    """The names before each doubtful NaN in a line. `understood` holds those already read as not finite."""
    if not may_hold_nan(lowered):
        return []
    names, name, end = [], "", 0
    for value in _VALUE.finditer(lowered):
        label = re.split(r"[|,;\t]| - ", lowered[max(end, value.start() - _LONGEST_LABEL) : value.start()])[-1]
        if not _AVERAGE.issuperset(_LETTERS.findall(label)):  # else it has the name before, as in `loss 0.4 (0.5)`
            name = " ".join(_NAME.findall(label)[-3 if "best" in label else -2 :])
        end = value.end()
        is_value = _NOT_FINITE.fullmatch(value[1]) and (
            re.search("[:=]", label) or not _NAMES_A_COUNT.match(lowered, end)
        )
        if role_of(name) in ("step", "epoch", "batch") and _WORD_FOLLOWS.match(lowered, end):
            continue  # a message, as in `epoch 1: nan check passed`
        if is_value and name and is_doubtful(name, value[1]):
            last = name.rpartition(" ")[2]
            if role_of(name) != "gradient" and not {name, last} & understood:
                names.append(last)
    return names


def flags_nan(lowered: str) -> bool:
    return ("nan" in lowered or "finite" in lowered) and bool(_FLAG.search(lowered))


def report_in(lowered: str, is_numbered: bool, is_training: bool) -> Report | None:
    """What a script's own guard says: that the loss is not finite, that something is, or that a step was skipped."""
    says_nan = any(word in lowered for word in ("nan", "finite", "not a n", "diverged")) and _NAN_WORD.search(lowered)
    says_loss = "loss" in lowered and re.search(r"loss(?![ _]scal)", lowered)
    if not says_nan and not (says_loss and _BAD_LOSS.search(lowered)):
        return "skip" if is_numbered and is_training and "skip" in lowered and _SKIP.search(lowered) else None
    is_terse = is_training and len(lowered.split()) <= 4 and not re.search(r"[\d|=]|: *-?nan", lowered)
    if _NO_EVENT.search(lowered) or not (is_terse or _EVENT.search(lowered) or (is_numbered and says_loss)):
        return None
    if says_loss:
        return "nan" if is_held_out(lowered) else "loss"
    if not is_training and not is_numbered:
        return None  # about the data, before training
    if "grad" in lowered:
        return "skip"  # routine under a loss scaler
    return None if re.search(r"\b(?:metrics?|scores?|accuracy|m?ap|m?iou|auc)\b", lowered) else "nan"
