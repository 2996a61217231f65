"""Rules for a blow-up whose onset is known. The cause follows the trigger, and not the op at which the NaN came."""

from __future__ import annotations

from typing import Callable, Optional

from ...record.timeline import EVAL_MODE, NEW_OPTIMIZER, NEW_WEIGHTS
from .. import onset
from ..facts import LIKELY, POSSIBLE, PROVEN, Facts, Verdict
from ..onset import Onset
from .common import unknown

_OnsetRule = Callable[[Facts, Onset], Optional[Verdict]]


def _on(*triggers: str) -> Callable[[_OnsetRule], Callable[[Facts], Verdict | None]]:
    return lambda rule: (
        lambda facts: rule(facts, facts.onset) if facts.onset and facts.onset.trigger in triggers else None
    )


def trigger_of(facts: Facts, found: Onset) -> str:
    rate = f"{found.rate or 0:.3g}"
    indices = ", ".join(str(record.index) for record in facts.records[:4])
    return {
        onset.BATCH: f"on the batch with record{'s' * (len(facts.records) > 1)} {indices}"
        if indices
        else "on one batch",
        onset.BUFFER: f"when one batch made the buffer {facts.poisoned} {found.factor:,.0f} times larger",
        onset.NEGATIVE_RATE: "when the learning rate went negative",
        onset.RATE_JUMP: f"when the schedule raised the learning rate to {rate} at once",
        onset.WARM_UP: f"when the warm-up passed a learning rate of {rate}",
        onset.HALF_MOMENTS: "as the optimizer's second moments underflowed float16",
        onset.UNREPEATED: "with a spike that the same state and batches do not reproduce",
        NEW_OPTIMIZER: f"when a new optimizer took over, at a learning rate of {rate}",
        NEW_WEIGHTS: "when those weights were unfrozen",
        EVAL_MODE: "when the model was left in eval mode",
    }.get(found.trigger, f"at a learning rate of {rate}" if found.rate else "for no reason that the history shows")


def _story(facts: Facts, found: Onset, explanation: str = "") -> str:
    growth, place = facts.growth.describe(), f" in {found.module}," * bool(found.module)
    end = (
        f"The loss has stayed far above its earlier level ({facts.symptom.what})."
        if facts.rise
        else f"Training blew up ({growth})."
    )
    began = f"It began at update {found.updates:,},{place} {trigger_of(facts, found)}."
    return " ".join(filter(None, (end.replace(" ()", ""), began, explanation, found.proof)))


@_on(onset.UNREPEATED)
def unrepeated_on_device(facts: Facts, found: Onset) -> Verdict | None:
    if facts.device is None:
        return None
    doubt = (
        f"{facts.device} has had a fault before."
        if facts.is_device_suspect
        else "A silent fault of the device does that."
    )
    return Verdict("hardware", LIKELY if facts.is_device_suspect else POSSIBLE, _story(facts, found, doubt))


@_on(onset.UNREPEATED)
def unrepeated(facts: Facts, found: Onset) -> Verdict | None:
    return unknown(
        _story(facts, found, "The script may change its weights or gradients in a way that is not recorded.")
    )


@_on(onset.BATCH)
def kick(facts: Facts, found: Onset) -> Verdict | None:
    if found.proof is None:
        return None
    is_extreme = bool(facts.records or facts.extreme_samples)
    what = (
        f"Its gradient was {found.factor:,.0f} times the usual" + ", from values far outside the others'" * is_extreme
    )
    return Verdict("data", PROVEN if is_extreme else POSSIBLE, _story(facts, found, what + "."))


@_on(onset.BUFFER)
def poisoned_buffer(facts: Facts, found: Onset) -> Verdict | None:
    return Verdict(
        "state",
        LIKELY if facts.records else POSSIBLE,
        _story(facts, found, "It was still in eval mode at the blow-up."),
    )


@_on(EVAL_MODE)
def eval_mode(facts: Facts, found: Onset) -> Verdict | None:
    why = "Its norm layers then keep stale statistics, and stop normalising."
    return Verdict("state", PROVEN if found.proof else POSSIBLE, _story(facts, found, why))


@_on(onset.HALF_MOMENTS)
def half_moments(facts: Facts, found: Onset) -> Verdict | None:
    why = "With float16 weights the optimizer state is float16 too, so a small gradient gives a huge update."
    return Verdict("precision", LIKELY, _story(facts, found, why))


def triggered(facts: Facts) -> Verdict | None:
    found = facts.onset
    is_named = found is not None and (found.proof or found.trigger not in (onset.RATE, onset.BATCH))
    if found is None or not (is_named or facts.rise) or (facts.unexplained_spike and not found.proof):
        return None
    if found.trigger == onset.BATCH:
        return Verdict(
            "divergence", POSSIBLE, _story(facts, found, "Whether that batch or the rate is to blame was not tried.")
        )
    is_plain = found.proof or found.trigger == onset.NEGATIVE_RATE
    return Verdict(
        "divergence",
        PROVEN if found.proof else LIKELY if is_plain or not facts.rise else POSSIBLE,
        _story(facts, found),
    )
