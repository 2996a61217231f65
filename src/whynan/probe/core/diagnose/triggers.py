"""Prove what set a blow-up off: train on from a snapshot as it went, and then with one thing changed."""

from __future__ import annotations

import contextlib
import math
from dataclasses import replace
from itertools import takewhile
from statistics import median

from ..base.errors import NotRun
from ..record.timeline import EVAL_MODE, NEW_WEIGHTS
from ..replay.changes import Rerun
from ..replay.protocols import Reruns
from . import extreme_records, layer_history, onset
from .facts import FINITE, NONFINITE, NOT_RUN, RERUN, Facts
from .onset import Onset
from .runner import ExperimentRunner

_UPDATES_AFTER, _UPDATES_AT_A_RATE = 30, 60
_DIVISORS = (2, 4, 8, 16, 40, 100, 400, 1000)
_SAFE_EPSILON = 1e-4


def find_onset(runner: ExperimentRunner) -> None:
    facts, recorded = runner.facts, runner.recorded
    found = facts.onset = onset.find(runner.timeline)
    if found is None:
        return
    facts.snapshot = runner.snapshots.before(found.step)
    if not isinstance(recorded, Reruns):
        runner.record(RERUN, NOT_RUN, "this framework's earlier steps are not kept")
        return
    with contextlib.suppress(NotRun):
        names = recorded.names_of_state()
        paths = [names[key].split(".")[:-1] for key in found.keys if key in names]
        shared = [names[0] for names in takewhile(lambda names: len(set(names)) == 1, zip(*paths))]
        facts.onset = found = replace(found, module=".".join(shared or next(iter(paths), [])) or None)
        facts.poisoned = names.get(found.keys[0]) if found.trigger == onset.BUFFER else None
        facts.layers = layer_history.table(runner.timeline, names, found.step)
    try:
        with runner.within(0.7):
            _Trials(runner, recorded, found).run()
    except NotRun as reason:
        runner.record(RERUN, NOT_RUN, str(reason))
    if (facts.onset or found).trigger in (onset.BATCH, onset.BUFFER):
        extreme_records.name(runner, recorded.delivery_at(found.step))


class _Trials:
    def __init__(self, runner: ExperimentRunner, recorded: Reruns, found: Onset) -> None:
        self._runner, self._facts, self._recorded, self._onset = runner, runner.facts, recorded, found
        if not self._facts.set_up.optimizer:
            raise NotRun("the updates are not an optimizer's")
        if self._facts.snapshot is None:
            raise NotRun("no snapshot is from before the blow-up")
        self._control = Rerun(self._facts.snapshot, found.step, _UPDATES_AFTER)

    def _losses(self, change: Rerun) -> dict[int, float]:
        return self._runner.do("training on from a snapshot", lambda: self._recorded.rerun(change))

    def _judge(self, losses: dict[int, float]) -> tuple[bool, str]:
        values = list(losses.values())
        late = median(values[-max(1, len(values) // 4) :]) if all(map(math.isfinite, values)) else values[-1]
        level, since = self._onset.level, self._control.snapshot.updates
        is_sound = abs(late) <= level + (min(3 * level, self._facts.rise / 3) if self._facts.rise else 3 * level)
        return is_sound and abs(
            values[-1]
        ) < 30 * level, f"loss {late:.4g} after {len(values)} steps from update {since}"

    def _cures(self, name: str, change: Rerun, how: str, trigger: str | None = None) -> bool:
        is_sound, detail = self._judge(losses := self._losses(change))
        if is_sound and change.clip and (spike := self._facts.growth.usual.objection(max(losses.values()))):
            is_sound, detail = False, f"it recovers, but the batch still gives {spike}"
        self._runner.record(name, FINITE if is_sound else NONFINITE, f"{how}: {detail}")
        if is_sound:
            self._facts.cures.append(change)
            if self._facts.onset is not None and self._facts.onset.proof is None:
                proof = f"{how[0].upper()}{how[1:]}, the next {change.updates} updates are fine."
                self._facts.onset = replace(self._facts.onset, trigger=trigger or self._onset.trigger, proof=proof)
        return is_sound

    def run(self) -> None:
        found, control, set_up = self._onset, self._control, self._facts.set_up
        losses = self._losses(replace(control, updates=0))
        is_sound, detail = self._judge(losses)
        self._runner.record(RERUN, FINITE if is_sound else NONFINITE, f"unchanged: {detail}")
        if is_sound:
            self._note_unrepeated(losses)
        elif found.trigger == onset.BUFFER:
            return
        elif found.trigger == onset.NEGATIVE_RATE:
            self._cures("rate_floor", replace(control, highest_rate=math.inf), "with the rate kept from going below 0")
        elif not (
            (
                found.trigger == EVAL_MODE
                and self._cures("train_mode", replace(control, in_train_mode=True), "in training mode")
            )
            or (set_up.has_half_moments and self._with_epsilon())
            or (found.trigger == onset.BATCH and self._without_batch())
        ):
            if found.trigger in (onset.BATCH, EVAL_MODE):
                self._onset = self._facts.onset = replace(found, trigger=onset.RATE)
            self._lower_rate()

    def _note_unrepeated(self, losses: dict[int, float]) -> None:
        """It means something only if the rerun followed the run up to the onset."""
        before = [
            each for each in self._runner.timeline.moments if each.step in losses and each.step < self._onset.step
        ]
        if len(before) > 1 and all(math.isclose(each.loss or 0, losses[each.step], rel_tol=1e-3) for each in before):
            self._facts.onset = replace(self._onset, trigger=onset.UNREPEATED)

    def _with_epsilon(self) -> bool:
        oldest = self._runner.snapshots.kept[0]
        change = replace(self._control, snapshot=oldest, epsilon=_SAFE_EPSILON, updates=_UPDATES_AT_A_RATE)
        with contextlib.suppress(NotRun):
            return self._cures("epsilon", change, "with an epsilon that float16 can hold", onset.HALF_MOMENTS)
        return False

    def _without_batch(self) -> bool:
        facts, control = self._facts, self._control
        if not self._cures("without_batch", replace(control, skips_onset=True), "without that batch"):
            return False
        samples = facts.extreme_samples = self._recorded.extreme_samples(self._onset.step)
        with contextlib.suppress(NotRun):
            if samples:
                how = f"without {len(samples)} of its samples"
                self._cures("without_samples", replace(control, without_samples=tuple(samples)), how)
            usual = facts.growth.usual.gradient_norm
            if usual and not facts.set_up.clips:
                clip = float(f"{usual:.1g}")
                self._cures("clipping", replace(control, clip=clip), f"with the gradient norm clipped at {clip:g}")
        return True

    def _lower_rate(self) -> None:
        """One rung below the first that is sound, since a rate at the edge only puts the blow-up off."""
        rate, was_sound = max(self._facts.set_up.rates, default=0.0), False
        rate = min(rate, self._onset.rate or rate) if self._onset.trigger == onset.WARM_UP else rate
        rate = max(rate, self._onset.rate or 0.0)
        change = replace(self._control, updates=_UPDATES_AT_A_RATE, only_new_weights=self._onset.trigger == NEW_WEIGHTS)
        for divisor in _DIVISORS if rate > 0 else ():
            change = replace(change, highest_rate=float(f"{rate / divisor:.1g}"))
            if not was_sound:
                was_sound = self._judge(self._losses(change))[0]
            elif self._cures("lower_rate", change, f"at a rate of at most {change.highest_rate:g}"):
                return


def is_worth_it(facts: Facts, cause: str) -> bool:
    """A NaN that follows a rise is only its end."""
    return cause == "divergence" or (cause in ("precision", "math", "unknown") and facts.growth.loss.factor >= 30)
