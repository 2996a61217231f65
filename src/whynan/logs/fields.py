"""The general reader: named numbers in a line, and what each name stands for."""

import math
import re
from dataclasses import dataclass, field
from functools import lru_cache

# Windows prints -nan(ind), 1.#QNAN and -1.#IND, and PaddleOCR pads to nanxxx. `nanms` is a timer.
NUMBER = (
    r"[-+]?(?:(?:nan(?:x+|\(\w{1,4}\))?|inf(?:inity|x+)?|1\.#(?:qnan|ind|inf)0*)(?![a-z_])"
    r"|(?:\d+(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?)"
)
_GROUPED = r"\d{1,3}(?:,\d{3}){1,5}(?:\.\d+)?(?!\d)"
_QUALIFIER = r"val|valid|validation|test|testing|eval|dev|grad|gradient|learning|loss|global|best|min|max|lowest|nan"
_PAIR = re.compile(
    rf"(?<![a-z\d_/.@])((?:(?:{_QUALIFIER})\.? (?:(?:avg|average|mean|total) )?)?(?!(?:nan|inf)\b)"
    r"[a-z_][\w/.@-]{0,60})(?![\w/.@])"
    r"(?: ?\([a-z_ ]{1,12}\)| value| (?:on|at|for|after) [a-z ]{1,20}?(?:\d{1,12} ?)?(?=[:=]| is ))?"
    r"""['"\]]?(?:\s{0,4}(?:[:=\uff1a]|-+>)|\s(?:is|was|of):?(?=\s)|(?=[\s\[(#]))\s{0,24}"""
    rf"""(?:(?:tf\.tensor|tensor|array|np\.float\d\d)?[\[('"#]\s{{0,12}}){{0,3}}({_GROUPED}|{NUMBER})"""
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
    ]
)
_HELD_OUT = frozenset(("val", "valid", "validation", "test", "testing", "eval", "dev", "vloss"))
_ROLES = {
    name: role
    for role, names in {
        "global_step": "global_step globalstep global_steps global_step/max_steps num_updates trainer/global_step",
        "step": "step _step iter iteration itr it iters niter train_step update",
        "batch": "batch batch_idx batch_id minibatch steps iterations",
        "epoch": "epoch ep train/epoch",
        "rate": "lr learning_rate learning_rate/lr lr/pg0 x/lr0 train/learning_rate train/lr lr-adam lr-adamw lr-sgd",
        "scale": "loss_scale lossscale",
        "nan_count": "nan_iterations",
        "loss": "cost avg_cost train_cost nll mse train_mse xent cross_entropy cross-entropy l_pix l_total",
    }.items()
    for name in names.split()
}
_TOTALS = frozenset(("loss", "total_loss", "loss_total", "total", "train_loss", "train/loss", "loss/train"))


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
    is_blank: bool = False  # empty cells or null, as pandas writes a NaN
    fault: Line | None = None  # shows a NaN that is in none of the losses

    def broken_losses(self) -> list[str]:
        return [name for name, value in self.losses.items() if not math.isfinite(value)]

    def total_name(self) -> str | None:
        return next((name for name in self.losses if name in _TOTALS), None)


def number(text: str) -> float:
    try:
        return float(text.replace(",", ""))
    except ValueError:
        return math.inf if "inf" in text else math.nan


@lru_cache(maxsize=4096)
def role_of(name: str) -> str | None:
    name = name.replace(" ", "_").strip("-.")
    if name in _ROLES:
        return _ROLES[name]
    words = set(_WORD.findall(name))
    if words & _NOT_A_MEASUREMENT:
        return None
    if "gnorm" in words or "gradnorm" in words or ("norm" in words and words & {"grad", "gradient"}):
        return "gradient"
    if any(word.startswith("loss") or word.endswith(("loss", "losses")) for word in words - {"lossless", "lossy"}):
        return "held_out" if words & _HELD_OUT else "loss"
    return None


def pairs(lowered: str) -> list[tuple[str, str]]:
    return _PAIR.findall(lowered)


def read_fields(line: Line, named: list[tuple[str, str]]) -> tuple[Reading, dict[str, float]]:
    """The reading, and the counters that it may take its step from."""
    reading = Reading(line)
    others: dict[str, float] = {}
    for name, text in named:
        role = role_of(name)
        if role == "loss":
            value = number(text)
            name = name.replace(" ", "_")
            if name not in reading.losses or not math.isfinite(value):
                reading.losses[name] = value
        elif role == "held_out":
            reading.held_out[name] = number(text)
        elif role == "gradient":
            reading.gradient = number(text)
        elif role and role not in others and math.isfinite(value := number(text)):
            others[role] = value
    reading.epoch, reading.rate, reading.scale = others.get("epoch"), others.get("rate"), others.get("scale")
    for role in ("global_step", "step"):
        if role in others:
            reading.step = int(others[role])
            break
    return reading, others
