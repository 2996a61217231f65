"""The general reader: named numbers in a line, and what each name stands for."""

import math
import re
from dataclasses import dataclass, field
from functools import lru_cache

from whynan.logs.numerals import NUMBER, number

_GROUPED = r"\d{1,3}(?:,\d{3}){1,5}(?:\.\d+)?(?!\d)"
_QUALIFIER = (
    r"(?:best|min|lowest)(?: val\w{0,7}| test| eval| dev| train\w{0,3})?"
    r"|val|valid|validation|test|testing|eval|dev|grad|gradient|learning|loss|global|max|nan"
)
_PAIR = re.compile(
    rf"(?<![a-z\d_/.@])((?:(?:{_QUALIFIER})\.? (?:(?:avg|average|mean|total) )?)?(?!(?:nan|inf)\b)"
    r"[a-z_][\w/.@-]{0,60})(?![\w/.@])"
    r"(?: ?\([a-z_ ]{1,12}\)| value| (?:on|at|for|after|in|over) [a-z\d ]{1,32}?(?=[:=]| is | was ))?"
    r"""['"\]]?(?:\s{0,4}(?:[:=\uff1a]|-+>)|\s(?:is|was|of|reached):?(?=\s)|(?=[\s\[(#]))\s{0,24}"""
    rf"""(?:(?:tensor|array)?[\[('"#]\s{{0,12}}){{0,3}}?({_GROUPED}|{NUMBER})"""
)
_NO_NUMBER = re.compile(
    r"""(?<![\w/.@])((?:(?:val|valid|validation|test|eval) )?[a-z_][\w/.@-]{0,60})['"]?"""
    r"""(?: ?[:=] {0,8}(?![\s{\[(])| (?=none|null|<?n/?a\b|--|\*\*|\?)| ?[:=] *$)"""
)
_WORD = re.compile(r"[a-z]+")
_NOT_A_MEASUREMENT = frozenset(
    [
        "weight",
        "weights",
        "coef",
        "coeff",
        "coefficient",
        "lambda",
        "factor",
        "alpha",
        "beta",
        "gamma",
        "ratio",
        "type",
        "fn",
        "func",
        "function",
        "use",
        "num",
        "best",
        "min",
        "max",
        "lowest",
        "thresh",
        "threshold",
        "eps",
        "time",
        "window",
        "freq",
        "interval",
        "every",
        "clip",
        "scale",
        "scaler",
        "scaling",
        "start",
        "margin",
        "mode",
        "patience",
        "initial",
        "init",
        "multiplier",
        "py",
        "pt",
        "pth",
        "ckpt",
        "decreased",
        "improved",
    ]
)
HELD_OUT = frozenset(
    ("val", "valid", "validation", "validate", "test", "testing", "eval", "evaluation", "dev", "vloss")
)
_LOSS_WORDS = frozenset(("nll", "mse", "xent", "elbo", "bce", "crossentropy", "bpb", "bpc", "bpd"))
# `loss_scale` is a setting, but `scale_loss` is a loss.
_ALSO_TERMS = frozenset(("clip", "margin", "alpha", "beta", "scale", "time", "start", "freq", "window"))
_NAN_WORDS = frozenset(("nan", "nans", "nonfinite"))
_COUNT_WORDS = frozenset(("count", "num", "n", "total", "iterations", "iters", "steps", "batches", "skipped", "losses"))
_SCORE = re.compile(r"acc(?:uracy)?(?![a-z])|top.?\d|f1")  # finite even when the outputs are NaN
_ROLES = {
    name: role
    for role, names in {
        "global_step": "global_step globalstep global_steps global_step/max_steps num_updates trainer/global_step "
        "train/global_step current_steps total_timesteps time/total_timesteps",
        "step": "step _step iter iteration itr it iters niter train_step train/step iter_num update",
        "batch": "batch batch_idx batch_id minibatch steps iterations",
        "epoch": "epoch ep train/epoch",
        "rate": "lr learning_rate learning_rate/lr lr/pg0 x/lr0 train/learning_rate train/lr lr-adam lr-adamw lr-sgd",
        "scale": "loss_scale lossscale",
        "loss": "cost avg_cost train_cost cross_entropy cross-entropy errd errg objective",
        "held_out": "val_cost valid_cost test_cost",
    }.items()
    for name in names.split()
}
TOTALS = frozenset(
    ("loss", "total_loss", "loss_total", "total", "train_loss", "train/loss", "loss/train", "loss/total")
)


@dataclass(frozen=True)
class Line:
    number: int
    text: str


@dataclass
class Reading:
    """What one line says about one step."""

    line: Line
    step: int | None = None
    epoch: float | None = None
    losses: dict[str, float] = field(default_factory=dict)
    held_out: dict[str, float] = field(default_factory=dict)
    gradient: float | None = None
    rate: float | None = None
    scale: float | None = None
    counts_epochs: bool = False  # the log has one line an epoch, so `step` is the epoch
    redrawn: bool = False  # a progress bar, which shows one step several times
    hides_nan: bool = False  # Hugging Face's Trainer, which prints 0.0 for it
    lost_its_loss: bool = False  # Megatron, which leaves the field out
    filled: set[str] = field(default_factory=set)  # every name that has a value
    blanks: list[str] = field(default_factory=list)  # losses with no number: empty, null or not understood
    strays: list[str] = field(default_factory=list)  # other names whose NaN may be a loss's
    counts_nans: bool = False  # the script's own count of NaN steps is above zero
    has_score: bool = False  # a validation accuracy was computed
    lacks_score: bool = False  # it is NaN, so it was not
    fault: Line | None = None  # shows a NaN that is in none of the losses

    def broken_losses(self) -> list[str]:
        return [name for name, value in self.losses.items() if not math.isfinite(value)]

    def total_name(self) -> str | None:
        return next((name for name in self.losses if name in TOTALS), None)


def words_of(name: str) -> list[str]:
    return _WORD.findall(name)


def is_held_out(name: str) -> bool:
    return not HELD_OUT.isdisjoint(words_of(name))


@lru_cache(maxsize=4096)
def role_of(name: str) -> str | None:
    name = name.replace(" ", "_").strip("-.")
    if name in _ROLES:
        return _ROLES[name]
    words = set(_WORD.findall(name))
    if words & _NAN_WORDS and words & _COUNT_WORDS and words <= _NAN_WORDS | _COUNT_WORDS | {"train", "loss"}:
        return "nan_count"
    if name.endswith("loss"):
        words -= _ALSO_TERMS
    if words & _NOT_A_MEASUREMENT:
        return None
    if "gnorm" in words or "gradnorm" in words or ("norm" in words and words & {"grad", "gradient"}):
        return "gradient"
    words -= {"lossless", "lossy"}
    says_loss = any(word.startswith("loss") or word.endswith(("loss", "losses")) for word in words)
    if says_loss or words & _LOSS_WORDS or name.startswith("l_"):
        return "held_out" if words & HELD_OUT else "loss"
    return None


@lru_cache(maxsize=4096)
def _is_validation_score(name: str) -> bool:
    return is_held_out(name) and bool(_SCORE.search(name))


def pairs(lowered: str) -> list[tuple[str, str]]:
    return _PAIR.findall(lowered)


def losses_without_number(lowered: str, filled: set[str]) -> list[str]:
    names = (name for name in _NO_NUMBER.findall(lowered) if name not in filled)
    return [name.replace(" ", "_") for name in names if role_of(name) in ("loss", "held_out")]


def read_fields(line: Line, named: list[tuple[str, str]]) -> tuple[Reading, dict[str, float]]:
    """The reading, and the counters that it may take its step from."""
    reading = Reading(line, filled={name for name, _ in named})
    others: dict[str, float] = {}
    for name, text in named:
        role = role_of(name)
        if role == "loss":
            value = number(text)
            name = name.replace(" ", "_")
            if name not in reading.losses or not math.isfinite(value):
                reading.losses[name] = value
        elif role == "held_out":
            reading.held_out[name.replace(" ", "_")] = number(text)
        elif name in HELD_OUT and "loss_train" in reading.losses:  # as in `loss train: 2.1, val: 2.3`
            reading.held_out[name] = number(text)
        elif role == "gradient":
            reading.gradient = number(text)
        elif role and role not in others and math.isfinite(value := number(text)):
            others[role] = value
        elif _is_validation_score(name):
            reading.has_score |= number(text) > 0
            reading.lacks_score |= math.isnan(number(text))
    reading.epoch, reading.rate, reading.scale = others.get("epoch"), others.get("rate"), others.get("scale")
    reading.counts_nans = others.get("nan_count", 0) > 0
    for role in ("global_step", "step"):
        if role in others:
            reading.step = int(others[role])
            break
    return reading, others
