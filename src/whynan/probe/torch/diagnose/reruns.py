"""The core's `Reruns` for PyTorch: the recorded step with the steps before it, and the optimizers that it feeds."""

from __future__ import annotations

import contextlib
import copy
import math
from collections.abc import Hashable, Iterator
from dataclasses import replace
from functools import partial
from itertools import cycle
from typing import Any, Callable, cast

import torch
from torch import nn

from ...core.base.errors import NotRun
from ...core.data.reader import Remote, reading
from ...core.data.sources import Delivery
from ...core.diagnose.extreme_records import EXTREME
from ...core.record.snapshots import Snapshot, Snapshots
from ...core.replay.changes import OtherBatch, Rerun
from ...core.replay.results import SetUp, Trial
from ..base import active_remedies, internals
from ..record.calls import Call, Link
from ..record.optimizers import Optimizers, weights_of
from ..record.program import Program
from ..record.step_log import Logged, StepLog
from ..replay.intervention import Intervention
from ..replay.replay import Replay
from .experiments.other_batch import program_on
from .experiments.samples import Layout, SamplesReplaced
from .experiments.training import SavedState, Taken, Training, at_present_rates

_STEPS_IN_A_TRIAL, _UPDATES_IN_A_TRIAL = 4, 6


class _InTrainMode(Intervention):
    def installed(self, call: Call) -> None:
        for module in call.modules.modules() if call.modules else ():
            module.training = True


class PastSteps:
    def __init__(self, program: Program, step: int, log: StepLog, optimizers: Optimizers, snapshots: Snapshots) -> None:
        self._program, self._step, self._log, self._snapshots = program, step, log, snapshots
        self._known, self._all = optimizers, optimizers.in_use()
        leaves = set(map(id, program.leaves))
        self._owners = [each for each in self._all if not leaves or leaves & set(map(id, weights_of(each)))]
        self._earlier = [each for each in log.steps if each.step < step or (program.is_update and each.step == step)]

    def alone(self, program: Program) -> PastSteps:
        """With a variant of the bad step, and none of the earlier ones."""
        return PastSteps(program, self._step, StepLog(), self._known, self._snapshots)

    def set_up(self) -> SetUp:
        like = self._latest_update()
        optimizer = next((each for reference, _ in like.updates if (each := reference())), None)
        if optimizer is None:
            return SetUp(clips=self._log.clips)
        rates, record = active_remedies.rates_of(optimizer), self._known.record_of(optimizer)
        bases = {group.get("max_lr", group.get("initial_lr", group.get("lr"))) for group in optimizer.param_groups}
        squares = (slots.get("exp_avg_sq", slots.get("square_avg")) for slots in optimizer.state.values())
        models = (call for call in self._program.calls if call.modules is not None and call.modules.has_parameters)
        return SetUp(
            type(optimizer).__name__,
            record.made_at.site if record else None,
            tuple(rate for rate in rates if isinstance(rate, float)),
            next(iter(bases)) if len(bases) == 1 and all(isinstance(each, float) for each in bases) else None,
            self._log.clips,
            any(getattr(each, "dtype", None) is torch.float16 for each in squares),
            next((call.where.site for call in models), None),
        )

    def _alike(self) -> list[Logged]:
        """Those with the bad step's loss."""
        objective = self._program.objective
        return [
            each for each in self._earlier if (each.program or each.delivery) and objective in (None, each.objective)
        ]

    def _latest_update(self) -> Logged:
        like = next((each for each in reversed(self._alike()) if each.updates), None)
        update = Logged(self._step, None, None, True)
        owners = [each for reference, _ in like.updates if (each := reference())] if like else self._owners
        update.clip, update.updates = like.clip if like else None, at_present_rates(owners or self._owners)
        return update

    def _with_update(self, program: Program | None) -> Logged:
        logged = self._latest_update()
        logged.program = program
        return logged

    def _whole_step(self) -> Program:
        """A loss that the script looked at first has had no backward pass yet."""
        program = self._program
        made = program.goal.call if isinstance(program.goal, Link) else None
        if program.seeds is not None or made is None or made.scalar is None or not self._owners:
            return program
        leaves = [weight for each in self._owners for weight in weights_of(each) if weight.requires_grad]
        return replace(program, goal=[program.goal], seeds=[None], leaves=leaves)

    def _since(self, snapshot: Snapshot) -> list[Logged]:
        steps = [each for each in self._earlier if each.step >= snapshot.step]
        if (steps[0].step if steps else self._step) != snapshot.step:
            raise NotRun("the steps since the snapshot were too many or too large to keep")
        if self._program.is_update and steps:
            last = steps[-1] = copy.copy(steps[-1])
            last.updates = last.updates or at_present_rates(self._all)
        return steps if self._program.is_update else [*steps, self._with_update(self._whole_step())]

    def _training(self, replay: Replay, snapshot: Snapshot | None) -> contextlib.AbstractContextManager[Training]:
        return Training(replay, self._all, cast(SavedState, snapshot.state) if snapshot else None).begun()

    def rerun(self, replay: Replay, change: Rerun) -> dict[int, float]:
        steps, losses = self._since(change.snapshot), {}
        readers: dict[int, Remote] = {}
        with contextlib.ExitStack() as undo, self._training(replay, change.snapshot) as training:
            training.adjust = partial(_adjust, change, len(self.set_up().rates) - 1)
            for logged in self._extended(steps, change):
                logged = self._loaded(logged, readers, undo, replay.deadline)
                if change.clip is not None:
                    logged = copy.copy(logged)
                    logged.clip = partial(nn.utils.clip_grad_norm_, max_norm=change.clip)
                intervention = self._intervention(logged, change)
                if intervention is not None and logged.delivery is not None:
                    intervention.prepares_batch = True
                loss = training.take(logged, intervention).loss
                if loss is not None and (
                    math.isnan(loss) or self._program.objective in (None, logged.objective) or not logged.objective
                ):
                    losses[logged.step] = loss
                if loss is not None and math.isnan(loss):
                    break
        if not losses:
            raise NotRun("the steps have no single loss")
        return losses

    def _extended(self, steps: list[Logged], change: Rerun) -> Iterator[Logged]:
        """Where the run ended too soon after the onset to judge a change, its batches come round again."""
        yield from steps
        missing = change.updates - sum(bool(each.updates) for each in steps if each.step > change.onset)
        again = [each for each in self._alike() if each.step != change.onset]
        first = next((at for at, each in enumerate(again) if each.is_fresh), 0)
        rates = self._latest_update().updates
        for number, earlier in enumerate(
            cycle(again[first:] if any(each.updates for each in again[first:]) else ()), self._step + 1
        ):
            if missing <= 0:
                return
            logged = copy.copy(earlier)
            logged.step, logged.updates = number, rates if earlier.updates else []
            missing -= bool(earlier.updates)
            yield logged

    def _intervention(self, logged: Logged, change: Rerun) -> Intervention | None:
        if logged.step == change.onset and change.skips_onset:
            return None
        if logged.step == change.onset and change.without_samples and logged.program:
            return SamplesReplaced(Layout(logged.program, None), change.without_samples)
        return _InTrainMode() if change.in_train_mode else Intervention()

    def loss_with(self, replay: Replay, snapshot: Snapshot) -> float | None:
        forward = Intervention()
        forward.forward_only = True
        with self._training(replay, snapshot):
            return replay.run(forward).loss

    def _program_at(self, step: int) -> Program | None:
        return next(
            (each.program for each in self._earlier if each.step == step), self._program if step == self._step else None
        )

    def extreme_samples(self, step: int) -> list[int]:
        program = self._program_at(step)
        return Layout(program, None).describe(EXTREME).outliers if program else []

    def delivery_at(self, step: int) -> Delivery | None:
        program, kept = self._program_at(step), (each.delivery for each in self._earlier if each.step == step)
        return next(iter(program.deliveries() if program else kept), None)

    def _loaded(
        self, logged: Logged, readers: dict[int, Remote], undo: contextlib.ExitStack, deadline: float
    ) -> Logged:
        """A step that was too large to keep becomes the bad step, on its own records."""
        if logged.delivery is None:
            return logged
        source, own = logged.delivery.source, next(iter(self._program.deliveries()), None)
        if own is None or own.source.dataset is not source.dataset:
            raise NotRun("the steps since the snapshot were too large to keep")
        if id(source.dataset) not in readers:
            readers[id(source.dataset)] = undo.enter_context(reading(source))
        arrays = readers[id(source.dataset)].ask(deadline, "batch", logged.delivery.keys)
        loaded = copy.copy(logged)
        loaded.program = program_on(OtherBatch(own, arrays), self._whole_step())
        return loaded

    def train_with(self, replay: Replay, make: Callable[[], Intervention], epsilon: float | None) -> Trial:
        """A fault of the update has spoiled the weights, so its trial begins at a snapshot."""
        snapshot = self._snapshots.before(self._step) if self._program.is_update else None
        sound = [each for each in self._alike() if each.program][-_STEPS_IN_A_TRIAL:]
        if snapshot and any(each.delivery for each in self._since(snapshot)):
            raise NotRun("the steps since the snapshot were too large to keep")
        if self._program.is_update and snapshot is None:
            raise NotRun("no snapshot is older than that update")
        steps = self._since(snapshot) if snapshot else [self._with_update(self._whole_step())]
        again = [*(self._with_update(each.program) for each in sound), *steps[-1:]]
        steps += [logged for _, logged in zip(range(_UPDATES_IN_A_TRIAL * bool(self._all)), cycle(again))]
        with self._training(replay, snapshot) as training:
            training.adjust = lambda group, _: group.update({"eps": epsilon} if epsilon else {})
            pair = (
                [training.take(sound[-1], each, False).loss for each in (Intervention(), make())]
                if sound and not snapshot
                else [None, None]
            )
            taken: list[Taken] = []
            for logged in steps:
                taken.append(training.take(logged, make()))
                if taken[-1].loss != taken[-1].loss:
                    break
        return Trial([(each.loss, each.gradient_norm) for each in taken], (pair[0], pair[1]))


def _adjust(change: Rerun, newest: int, group: dict[str, Any], at: int) -> None:
    if (
        change.highest_rate is not None
        and isinstance(group["lr"], float)
        and (at == newest or not change.only_new_weights)
    ):
        group["lr"] = min(max(group["lr"], 0.0), change.highest_rate)
    if change.epsilon is not None:
        group["eps"] = change.epsilon


def names_of_state(replay: Replay) -> dict[Hashable, str]:
    world = replay.world
    members = (
        (module, name, tensor)
        for module in world.modules
        for table in internals.members_of(module)[1:]
        for name, tensor in table.items()
    )
    return {id(tensor): world.name_of(module, name) for module, name, tensor in members if tensor is not None}
