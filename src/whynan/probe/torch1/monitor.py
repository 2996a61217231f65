"""Measure each backward pass and each update, and hand them to the core."""

from __future__ import annotations

import math
import time
import weakref
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..core.base import machine
from ..core.base.formats import Finding
from ..core.base.locations import Where
from ..core.base.stop_policy import AT_FINDING
from ..core.detect.harm import Observation
from ..core.detect.symptom import Symptom
from ..core.diagnose.facts import Fix
from ..core.diagnose.finding import Amendment
from ..core.record.history import Reading
from ..core.session import Session
from ..core.triage import BadStep, Triage
from ..oplist.stop.models import Model, Models
from .base import internals, measure
from .diagnose.recorded_step import Torch1RecordedStep
from .record.tape import Call, Step, Tape
from .stop.checkpoints import Checkpoints
from .stop.training_state import State, weights_of

_UPGRADE = (
    "Upgrade to PyTorch 2.0 or later. whynan then also checks the device op by op, tries fixes at the faulty line, "
    "saves a capsule, heals the run, and compares the ranks of a job."
)
_SECONDS_LEFT_TO_FAULTY_RANK = 10.0


class Watch:
    def __init__(self, session: Session, tape: Tape) -> None:
        self._session, self._tape = session, tape
        self.optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self.restart()

    def restart(self) -> None:
        self._triage = Triage(self._session)
        self._scaling: tuple[Any, Tensor] | None = None
        # By id: each weight, its norm when last read, and whether it was bad when first read.
        self._weights: dict[int, tuple[weakref.ref[Tensor], float, bool]] = {}
        self._updated_by_hand: list[Tensor] = []
        self._loss_places: set[object] = set()
        self._models = Models(self._session, lambda model: measure.are_finite(list(model.weights.values())))
        self.checkpoints = Checkpoints(self._session, self._models)
        self._model: Model | None = None
        # The last backward pass was bad, and no update has followed it yet.
        self._awaits_update = False
        # The call that made a bad loss, which the script has looked at and so far left alone.
        self._inspected: int | None = None
        self._state: weakref.ref[State] | None = None
        self._session.stopping.keep_now = self._keep

    def loss_scaled(self, scaler: Any, loss: Any) -> None:
        if scaler.is_enabled() and isinstance(loss, Tensor):
            self._scaling = scaler, loss

    def scalar_inspected(self, value: Tensor, call: Call) -> None:
        """A script that looks at its loss first may never call backward on a bad one."""
        if call.place not in self._loss_places or call.order == self._inspected:
            return
        session = self._session
        if session.finding is not None and not session.stopping.weights_finite:
            return
        if self._inspected is not None:
            self._inspected = None
            self._triage.update_skipped(self._model)
        if math.isfinite(loss := value.item()):
            return
        self._inspected = call.order
        if session.finding is None:
            bad_step = self._bad_step(Step([value], [None]), call.where, "forward", f"the loss was {loss}")
            self._triage.report(bad_step, step=session.steps, loss=loss)

    def before_backward(self) -> None:
        """Bad gradients that are still there belong to an update that is being accumulated."""
        self._inspected, self.checkpoints.read_from = None, []
        if self._awaits_update and self._model is not None:
            weights = list(self._model.weights.values())
            if measure.are_finite([*_gradients_of(weights), *weights]):
                self._awaits_update, self._updated_by_hand = False, []
                self._triage.update_skipped(self._model)

    def _learn_loss_places(self, step: Step) -> None:
        """The loss may have been divided, for accumulation, after the script looked at it."""
        for link in filter(None, step.goals):
            self._loss_places.add(link.call.place)
            if link.call.name in ("__truediv__", "__mul__") and len(link.call.links) == 1:
                self._loss_places.add(link.call.links[0].call.place)

    def after_backward(self, roots: list[Tensor], seeds: list[Any], keeps_graph: bool, raised: bool = False) -> None:
        """`raised` means that anomaly detection ended the pass."""
        session, number = self._session, self._session.steps
        (scaler, unscaled), self._scaling = self._scaling or (None, None), None
        if unscaled is not None and unscaled.numel() == 1:
            roots, seeds = [unscaled], [None]
        step, where = Step(roots, seeds), internals.where_called()
        scalars = [root for root in roots if root.numel() == 1] + ([internals.scale_of(scaler)] if scaler else [])
        values, norms = measure.read(scalars, [leaf.grad for leaf in step.leaves if leaf.grad is not None])
        scale = (values.pop() or 1.0) if scaler else 1.0
        loss, gradient_norm = sum(values) if values else None, math.nan if raised else math.hypot(*norms) / scale
        if not number:
            self._describe_run(step)
        self.check_weights_updated_by_hand()
        if self._updated_by_hand and not (self._awaits_update and session.stopping.weights_finite):
            self._updated(self._updated_by_hand)
        optimized = {id(weight) for optimizer in self.optimizers for weight in _weights_of(optimizer)}
        self._updated_by_hand = [] if optimized & set(map(id, step.leaves)) else step.leaves
        weights = self._updated_by_hand or [w for w in step.leaves if id(w) in optimized or _is_parameter(w)]
        self._follow(step, weights)
        self._weigh([weight for weight in weights if not self._is_known(weight)])
        if not math.isfinite(gradient_norm) and not scaler:
            self._weigh(weights)  # L-BFGS moves them between the calls of its closure
        self._weights = {key: kept for key, kept in self._weights.items() if kept[0]() is not None}
        weight_norm = math.hypot(*(norm for _, norm, _ in self._weights.values() if math.isfinite(norm)))
        session.add_step(Reading(number, loss, gradient_norm, weight_norm, self._learning_rate()))
        self._awaits_update = not math.isfinite(gradient_norm)
        if self._awaits_update and self._updated_by_hand and not scaler:
            self._keep(is_last_chance=False)
        elif (
            not self._awaits_update
            and session.stopping.weights_finite
            and session.rewind.snapshots.is_due(session.steps)
        ):
            session.rewind.snapshot(self._read_state, session.steps, session.updates)

        is_scaled, triage = bool(scaler) and not raised, self._triage
        seen = Observation(loss, gradient_norm, scale if is_scaled else None, can_wait=not raised, can_retest=is_scaled)
        if triage.after_backward(seen, partial(self._bad_step, step, where)):
            triage.gradients_discarded()
            self._learn_loss_places(step)
        if triage.pending is not None and triage.pending.symptom.step == number:
            step.weights_then = {id(weight): weight.detach().clone() for weight in self._updated_by_hand}
        elif not keeps_graph:
            for call in step.calls:
                call.forget()
        session.end_step()

    def _follow(self, step: Step, weights: list[Tensor]) -> None:
        if weights:
            self._model = self._models.stepping(weights)
            buffers = (buffer for module in step.modules for _, buffer in internals.buffers_of(module).items())
            self._model.companions.add([buffer for buffer in buffers if type(buffer) is Tensor])

    def _read_state(self) -> State:
        state = State(self._models.current, list(self.optimizers), self._state() if self._state else None)
        self._state = weakref.ref(state)
        return state

    def _keep(self, is_last_chance: bool = True) -> None:
        if self._session.stopping.weights_finite and self._models.current and self._models.are_finite():
            self._session.stopping.rescue.keep(self._read_state, self._session.updates, is_last_chance)

    def _updated(self, weights: list[Tensor]) -> None:
        self._awaits_update, self._inspected = False, None
        self._triage.update_made(self._model_of(weights), self._were_finite(weights))

    def _model_of(self, weights: list[Tensor]) -> Model | None:
        owners = (model for model in self._models.current if weights and id(weights[0]) in model.weights)
        return next(owners, self._model)

    def _were_finite(self, weights: list[Tensor]) -> bool:
        """When they were last weighed."""
        return all(math.isfinite(self._weights[id(weight)][1]) for weight in weights if id(weight) in self._weights)

    def before_update(self, optimizer: Any) -> None:
        if not self._awaits_update and self._triage.pending is None:
            return
        if not measure.are_finite(_gradients_of(_weights_of(optimizer))):
            self._keep()
            self._triage.update_takes_bad_gradients()
        elif all(measure.are_finite(_gradients_of(_weights_of(each))) for each in self.optimizers):
            self._triage.gradients_discarded()

    def after_update(self, optimizer: Any) -> None:
        self._tape.last_update = internals.where_called()
        self._check(weights := _weights_of(optimizer))
        self._session.updates += 1
        if weights:
            self._updated(weights)

    def check_weights_updated_by_hand(self) -> None:
        self._check(self._updated_by_hand)

    def finish(self) -> None:
        self.check_weights_updated_by_hand()
        self._triage.finish()

    def _check(self, weights: list[Tensor]) -> None:
        if not self._weigh(weights):
            return
        try:
            self._triage.update_takes_bad_gradients(weights_hit=True)
            if self._session.finding is None:
                what = "an update left a weight that is not finite"
                self._triage.report(
                    self._bad_step(Step([], []), self._tape.last_update, "update", what), weights_hit=True
                )
        finally:  # a stop may have put them back
            self._session.stopping.measured(self._model_of(weights), measure.are_finite(weights))

    def _is_known(self, weight: Tensor) -> bool:
        return id(weight) in self._weights and self._weights[id(weight)][0]() is weight

    def _weigh(self, weights: list[Tensor]) -> bool:
        """Whether one that was finite no longer is."""
        is_corrupted = False
        for weight, norm in zip(weights, measure.read([], weights)[1]):
            _, before, from_start = self._weights[id(weight)] if self._is_known(weight) else (None, norm, None)
            is_corrupted = is_corrupted or (math.isfinite(before) and not math.isfinite(norm))
            from_start = not math.isfinite(norm) if from_start is None else from_start
            self._weights[id(weight)] = weakref.ref(weight), norm, from_start
        return is_corrupted

    def _bad_step(self, step: Step, where: Where, phase: str, what: str) -> BadStep:
        session, update_site = self._session, self._tape.last_update.site
        recorded = Torch1RecordedStep(
            self._tape.dispatcher, step, {key: kept[2] for key, kept in self._weights.items()}
        )
        symptom = Symptom(session.steps - 1, session.updates, phase, what, where.site, False, update_site=update_site)
        return BadStep(recorded, symptom, partial(self._prepare, recorded, phase), recorded.fails_again)

    def _prepare(self, recorded: Torch1RecordedStep, phase: str) -> Amendment:
        session = self._session
        distributed = torch.distributed
        rank = distributed.get_rank() if distributed.is_available() and distributed.is_initialized() else None
        may_be_innocent = rank is not None and phase == "backward" and session.finding is None
        stops_here = session.settings.stop == AT_FINDING
        if may_be_innocent and stops_here and session.experiments_allowed and not recorded.fails_again():
            time.sleep(_SECONDS_LEFT_TO_FAULTY_RANK)  # a launcher ends every rank when one exits

        def amend(finding: Finding) -> None:
            finding["fixes"].append(asdict(Fix(_UPGRADE)))
            if recorded.origin is not None:
                finding["rank"] = rank

        return amend

    def _learning_rate(self) -> float | None:
        rates = [group.get("lr") for optimizer in self.optimizers for group in optimizer.param_groups]
        return max((float(rate) for rate in rates if isinstance(rate, (int, float))), default=None)

    def _describe_run(self, step: Step) -> None:
        versions: dict[str, object] = {"torch": torch.__version__}
        used = sorted({leaf.device for leaf in step.leaves if leaf.device.type == "cuda"}, key=str)
        if used:
            versions.update(cuda=torch.version.cuda, hip=torch.version.hip, cudnn=torch.backends.cudnn.version())
        cards = [machine.describe_card(str(device), torch.cuda.get_device_name(device)) for device in used]
        self._session.environment.update(machine.describe_stack(versions, cards))


def _is_parameter(tensor: Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter)


def _weights_of(optimizer: Any) -> list[Tensor]:
    return [weight for weight in weights_of(optimizer) if weight.grad is not None]


def _gradients_of(weights: list[Tensor]) -> list[Tensor]:
    return [weight.grad for weight in weights if weight.grad is not None]
