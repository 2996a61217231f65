"""The core's `RecordedStep` for PyTorch."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Hashable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Callable

import torch
from torch import Tensor, nn

from ...core.base.errors import NotRun
from ...core.base.files import private_file
from ...core.base.locations import Site, Where
from ...core.data.sources import Delivery
from ...core.diagnose.fix_text import advise
from ...core.heal.policy import HealedStep
from ...core.heal.remedy import Remedy
from ...core.patches import stable_forms
from ...core.record.snapshots import Snapshot
from ...core.replay.changes import (
    AsItWas,
    Change,
    FillInputs,
    FiniteMasks,
    GuardOp,
    LowerRate,
    OnCpu,
    OneDevice,
    OptimizerEpsilon,
    OtherBatch,
    OtherKernel,
    Rerun,
    ResetState,
    StableForm,
    Standardised,
    SwapDtype,
    Uncompiled,
    Upcast,
    WithoutSamples,
)
from ...core.replay.checked_replays import CheckedReplays
from ...core.replay.results import Advice, Batch, OpCheck, Outcome, SetUp, Trial
from ...core.replay.retraining import Retraining
from ...core.replay.templates import CodeTemplates
from ...core.trace.graph import FUNCTION, Input, Op, Role, Trace, Value
from ...core.trace.origin import Origin, find_origin
from ..base import devices, internals, measure
from ..base.code_templates import templates
from ..capsule import write
from ..record.calls import modules_of, roots_of
from ..record.optimizers import Optimizers
from ..record.program import Program
from ..record.recent_calls import RecentCalls
from ..record.update_program import Update
from ..replay import corrupted_state, refetch, sharding
from ..replay.intervention import Intervention, Result
from ..replay.isolated_op import IsolatedOp
from ..replay.other_ranks import OtherRanks
from ..replay.random_draws import Draws
from ..replay.replay import Replay
from . import fix_text, set_up_fixes, shared_changes
from .experiments import guards, kernels, other_batch, replicas
from .experiments.audit import Auditor, run_again
from .experiments.miscompile import CandidateOps
from .experiments.precision import Precision
from .experiments.retrain import train_afresh
from .experiments.samples import InputsFilled, Layout, SamplesReplaced, SequenceSpy
from .experiments.stable_forms import StableForms
from .experiments.state import StateReset
from .experiments.upcast_step import Upcasting
from .experiments.wide_on_cpu import PrecisionOnCpu
from .reruns import PastSteps, names_of_state
from .tracing.tracer import Check, Tracer

# Small enough that no loss scale overflows, while 0 times Inf is still NaN.
_TINY_SEED = 2.0**-10
_UPLOADS_TRIED = 200
_NO_FLOAT64 = "the device has no float64"


class TorchRecordedStep(CheckedReplays[IsolatedOp, Result]):
    """With no program, every experiment is `NotRun`."""

    auditor, run_again = Auditor, run_again
    past: Callable[[], PastSteps]
    why_no_program = "the calls that led to it were not recorded"

    def __init__(
        self, program: Program | None, recent_calls: RecentCalls, optimizers: Optimizers, step: int, updates: int
    ) -> None:
        super().__init__()
        self._program = program
        self._recent_calls = recent_calls
        self._optimizers = optimizers
        self._step, self._updates = step, updates
        self._draws = Draws()
        self._origin: Origin | None = None
        self._traced = Trace([], None)
        self._raw_kernels: dict[str, None] = {}
        self._tried_rewinding = False
        # By name, those that a trace found bad, and that were sound when training began.
        self.corrupted_weights: dict[str, Tensor] = {}

    @property
    def program(self) -> Program:
        if self._program is None or not self._program.calls:
            raise NotRun(self.why_no_program)
        return self._program

    @cached_property
    def _replay(self) -> Replay:
        return Replay(self.program)

    @cached_property
    def _layout(self) -> Layout:
        spy = SequenceSpy()
        if spy.applies_to(self.program):
            self.run(spy)
        return Layout(self.program, spy.batch_size)

    @cached_property
    def _retraining(self) -> Retraining:
        return Retraining(partial(train_afresh, self._replay, self._optimizers), self._updates)

    @cached_property
    def _widening(self) -> Upcasting:
        make_tracer = partial(Tracer, self._describe_state)
        return Upcasting(
            self._replay, self.run, make_tracer, lambda: self._layout, self._traced, self._draws, self._device_lacks
        )

    def _device_lacks(self, change: Change | Remedy) -> bool:
        """Whether it asks for float64 of a device that has none."""
        if not isinstance(change, (Upcast, Remedy)) or change.dtype != "float64":
            return False
        return not devices.has_float64(torch.device(self.accelerator() or "cpu"))

    def run(self, intervention: Intervention | None = None) -> Result:
        return self._timed().run(intervention)

    def _check(self, intervention: Intervention) -> Result:
        """Only to learn whether the step is finite."""
        intervention.keeps_gradients = False
        return self.run(intervention)

    def redo(self, widening: Remedy | None, batch: Change | None, seed_factor: float) -> Result:
        def run(intervention: Intervention) -> Result:
            intervention.keeps_effects, intervention.seed_factor = True, seed_factor
            return self.run(intervention)

        if isinstance(batch, (WithoutSamples, OtherBatch)):
            return self._on_batch(batch, run)
        if widening and self._device_lacks(widening):
            raise NotRun(_NO_FLOAT64)
        return run(Precision(widening, self._draws) if widening else self._intervention(AsItWas()))

    def deliveries(self, load: Callable[[Delivery], list[Any]]) -> list[Delivery]:
        return self.program.deliveries()

    def trace_of(self, batch: OtherBatch) -> Trace:
        tracer = Tracer(self._describe_state)
        with self._shared(batch):
            self._on_batch(batch, lambda _: self.run(tracer))
        return tracer.trace

    def save_samples(self, stem: str, samples: list[int]) -> str:
        rows = {name: self._layout.by_sample(tensor) for name, tensor in self._layout.inputs}
        with private_file(stem + ".pt") as file:
            internals.save({name: each[samples].cpu() for name, each in rows.items() if each is not None}, file)
        return stem + ".pt"

    def numbers(self) -> HealedStep:
        result = self.run()
        return HealedStep(
            result.loss, measure.total(measure.read([], [each for each in result.gradients if each is not None])[1])
        )

    @property
    def templates(self) -> CodeTemplates:
        return templates((self.accelerator() or "cpu").partition(":")[0])

    @cached_property
    def _past(self) -> PastSteps:
        return self.past()

    def _timed(self) -> Replay:
        self._replay.deadline = self.deadline
        return self._replay

    def set_up(self) -> SetUp:
        return self._past.set_up()

    def rerun(self, change: Rerun) -> dict[int, float]:
        return self._past.rerun(self._timed(), change)

    def loss_with(self, snapshot: Snapshot) -> float | None:
        return self._past.loss_with(self._timed(), snapshot)

    def extreme_samples(self, step: int) -> list[int]:
        return self._past.extreme_samples(step)

    def delivery_at(self, step: int) -> Delivery | None:
        return self._past.delivery_at(step)

    def names_of_state(self) -> dict[Hashable, str]:
        return names_of_state(self._replay)

    def train_with(self, change: Change) -> Trial:
        if isinstance(change, Standardised):
            program = set_up_fixes.on_standardised_inputs(self.program)[0]
            return self._past.alone(program).train_with(self._timed(), _with_data_code, None)
        if isinstance(change, OptimizerEpsilon):
            return self._past.train_with(self._timed(), Intervention, change.value)
        if isinstance(change, Upcast) and self.program.is_update:
            raise NotRun("the optimizer cannot be run in another dtype")
        return self._past.train_with(self._timed(), partial(self._intervention, change, is_other_step=True), None)

    def modules(self) -> list[nn.Module]:
        """Those of the step, in an order that all ranks share."""
        calls = self._program.calls if self._program else []
        return list({id(m): m for m in modules_of(calls)}.values())

    def may_fetch_again(self) -> None:
        """For a finding only, since it runs the data set's code."""
        if self._program is not None:
            self._program.extend = partial(refetch.follow_bad_batches, earlier=self._recent_calls.calls())

    @property
    def is_split(self) -> bool:
        """Whether its replays need other ranks."""
        return any(map(sharding.splits_weights, roots_of(self._program.calls if self._program else [])))

    @property
    def other_ranks(self) -> OtherRanks:
        return self._replay.world.split.others

    def follow(self, change: dict[str, Any], is_traced: bool) -> Trace | None:
        """Replay along with the lead rank."""
        if is_traced:
            return self.trace_once()
        own = shared_changes.from_json(change, self._traced.ops)
        if isinstance(own, GuardOp) and guards.guard_for(own.op, own.variant) is None:
            own = AsItWas()
        if isinstance(own, WithoutSamples):
            intervention: Intervention = SamplesReplaced(self._layout, own.samples)
        else:
            intervention = self._intervention(own)
        intervention.differentiates_bad_loss, intervention.prepares_batch = True, False
        self._check(intervention)
        return None

    def trace_once(self) -> Trace:
        """In exactly one replay, which the partners can match."""
        tracer = Tracer(self._describe_state)
        tracer.op_hooks, tracer.prepares_batch = [*tracer.op_hooks, self._draws.record], False
        self._replay.saves_activations()
        self._check(tracer)
        self._traced = tracer.trace
        return tracer.trace

    def redo_live(self, batch: Change | None, backward: Callable[[list[Tensor], Any], None]) -> Result:
        run = partial(self._replay.run_live, backward=backward)
        return self._on_batch(batch, run) if isinstance(batch, (WithoutSamples, OtherBatch)) else run(Intervention())

    @contextlib.contextmanager
    def _shared(self, change: Change) -> Iterator[None]:
        self.other_ranks.change = shared_changes.to_json(change)
        try:
            yield
        finally:
            self.other_ranks.change = {}

    @property
    def communicates(self) -> bool:
        return "_replay" in vars(self) and self._replay.world.communicates

    @property
    def had_finite_loss(self) -> bool:
        return all(map(measure.is_finite, self.program.losses)) and self.program.seeds is not None

    def trace(self, on_cpu: OnCpu | None = None) -> Trace:
        self._draws = Draws()
        tracer = Tracer(self._describe_state)
        tracer.op_hooks = [
            *tracer.op_hooks,
            self._draws.record,
            *(kernels.PinnedToCpu(on_cpu, self.deadline).op_hooks if on_cpu else ()),
        ]
        self.run(tracer)
        if tracer.trace.symptom is None and self.program.alternatives:
            following, *rest = self.program.alternatives
            self._program = self._replay.program = replace(following, is_to_blame=True, alternatives=rest)
            return self.trace(on_cpu)
        may_rewind = not (self._tried_rewinding or self.program.is_update) and tracer.trace.symptom is not None
        self._tried_rewinding = True
        if may_rewind and corrupted_state.rewind(self._replay, tracer.was_read_corrupted):
            tracer.isolated_ops.clear()
            return self.trace(on_cpu)
        tracer.trace.bad_state = list(set_up_fixes.bad_state(self._replay.world)) if not self._step else []
        tracer.trace.is_approximate = bool(self._replay.rewound) or self.other_ranks.were_imitated
        tracer.trace.stage = self.program.stage
        self._traced, self._raw_kernels = tracer.trace, tracer.raw_kernels.names
        vars(self).pop("_widening", None)
        self._origin = find_origin(tracer.trace.symptom) if tracer.trace.symptom else None
        taken, maker = self.program.number_taken, self._origin and self._origin.value.producer
        if taken and maker and not all(map(math.isfinite, maker.scalars)):
            maker.may_come_from = taken.where.site
        self._isolated_ops.update(
            (op, kept) for op, kept in tracer.isolated_ops.items() if self._origin and op is self._origin.op
        )
        tracer.isolated_ops.clear()
        return tracer.trace

    def _describe_state(self, tensor: Tensor, role: Role, name: str) -> Input:
        if role is Role.WEIGHT and self._is_garbage(tensor):
            writer = self._optimizers.garbage_from_start.get(id(tensor)) or self._recent_calls.writer_of(tensor)
            written_by, where = writer or (None, Where())
            return Input(role, name, where.site, written_by, bad_from_start=True, is_garbage=True)
        if measure.is_finite(tensor):
            return Input(role, name)
        written_by, where = self._recent_calls.writer_of(tensor) or (None, Where())
        from_start = self._step == 0 or id(tensor) in self._optimizers.bad_from_start
        if role is Role.WEIGHT and not (from_start or self.program.is_update):
            self.corrupted_weights[name] = tensor
        return Input(role, name, where.site, written_by, from_start)

    def _is_garbage(self, weight: Tensor) -> bool:
        is_untrained = self._step == 0 and not self.program.is_update
        return (is_untrained or id(weight) in self._optimizers.garbage_from_start) and measure.looks_unwritten(weight)

    def _replay_with(self, check: Check | None, change: Intervention | None) -> Result:
        if check is None:
            return self.run(change)
        tracer = Tracer(self._describe_state, check, beneath=change)
        result = self.run(tracer)
        if isinstance(check, Auditor):
            check.unchecked.update(tracer.raw_kernels.names)
        return result

    def accelerator(self) -> str | None:
        program = self.program
        tensors = (*program.leaves, *(held.tensor for call in program.calls for held in call.held), *program.losses)
        traced = sorted({op.device for op in self._traced.ops})
        used = (*(tensor.device for tensor in tensors), *map(torch.device, traced))
        return next(map(str, filter(devices.is_accelerator, used)), None)

    def try_op(self, op: Op) -> OpCheck:
        if op.kind == FUNCTION:
            raise NotRun(f"{op.name} has kernels of its own, which cannot be run alone")
        if op not in self._isolated_ops:
            raise NotRun(f"{op.name} draws random numbers, or its inputs were too large to keep")
        return self._isolated_ops[op].op_check(op, self.deadline)

    def try_upload(self, like: Value) -> OpCheck:
        device = torch.device(self.accelerator() or "cpu")
        known = torch.linspace(1, 2, like.size, device=devices.CPU).to(getattr(torch, like.dtype)).view(like.shape)
        isolated = IsolatedOp(torch.ops.aten._to_copy.default, (known,), {"device": device})
        isolated.seen = isolated.run()
        site = like.given.site if like.given else None
        op = Op(0, "to_copy", "input", [], str(isolated.func), site=site, inner_site=site, device=str(device))
        op.is_transfer = True
        self._isolated_ops[op] = isolated
        return isolated.op_check(op, self.deadline, keep_trying=_UPLOADS_TRIED)

    def try_links(self, devices: list[str], like: Op) -> OpCheck:
        return replicas.try_links(devices, like)

    def lone_gradient(self) -> Op | None:
        program = self.program
        if not program.gradients_were_fresh or any(map(internals.has_gradient_hooks, program.leaves)):
            return None
        tracer = Tracer(self._describe_state)
        try:
            result = self.run(tracer)
        except NotRun:
            return None
        pairs = [(leaf.grad, replayed) for leaf, replayed in zip(program.leaves, result.gradients)]
        differing = [index for index, pair in enumerate(pairs) if not _same_gradient(*pair)]
        runs_python = any(op.phase == "backward" and op.forward is None and op.site for op in tracer.trace.ops)
        if len(differing) != 1 or len(pairs) < 2 or runs_python or not result.finite:
            return None
        maker = tracer.gradient_makers[differing[0]]
        while maker is not None and maker.name in ("copy", "clone") and maker.inputs:  # autograd storing the gradient
            maker = maker.inputs[0].producer
        return maker

    def miscompiled_op(self) -> Op | None:
        suspects = CandidateOps()
        self._inspect(suspects)
        wrong = suspects.first_wrong() if suspects.found else None
        if wrong is None:
            return None
        self._isolated_ops[wrong[0]] = wrong[1]
        return wrong[0]

    def other_kernels(self, op: Op) -> list[OtherKernel]:
        # Each attention kernel draws its own dropout, so a cure could be luck.
        has_luck = "attention" in op.name and self._draws.in_attention and op is not self._wrong_op
        return [] if has_luck else [OtherKernel(name, op) for name in kernels.switches_for(op)]

    def fails_at_any_loss_scale(self) -> bool | None:
        """None if the step cannot be replayed."""
        intervention = Intervention()
        intervention.seed_factor = _TINY_SEED
        try:
            return not self.run(intervention).finite
        except NotRun:
            return None

    @property
    def traced_nonfinite(self) -> bool:
        return any(
            value.bad for op in self._traced.ops for value in op.inputs if value.producer is not self._traced.ops[-1]
        )

    def shows_nonfinite(self) -> bool:
        try:
            return self.trace().symptom is not None
        except NotRun:
            return False

    def name_of(self, module: nn.Module, attribute: str) -> str:
        return self._replay.world.name_of(module, attribute)

    def batch(self) -> Batch:
        return self._layout.describe()

    def attempt(self, change: Change) -> Outcome:
        with self._shared(change):
            return self._attempt(change)

    def _attempt(self, change: Change) -> Outcome:
        if isinstance(change, LowerRate):
            if self._replay.world.split.is_in_use or self.program.stage:
                raise NotRun("the updates of a model that is split among ranks cannot be repeated")
            return self._retraining.attempt(change.divisor)
        remark = ""
        if isinstance(change, OptimizerEpsilon):
            result = self._with_epsilon(change.value)
        elif isinstance(change, (WithoutSamples, OtherBatch)):
            result = self._on_batch(change, self._check)
        elif isinstance(change, (OnCpu, OtherKernel)):
            result, remark = self._on_other_kernel(change)
        elif isinstance(change, Upcast) and not (change.modules or change.site or self.program.is_update):
            result, remark = self._widening.attempt(change, self.had_finite_loss)
        elif isinstance(change, (GuardOp, StableForm)):
            result = self._rewritten(change)
        elif isinstance(change, Standardised):
            program, largest = set_up_fixes.on_standardised_inputs(self.program)
            with self._replay.of(program):
                result, remark = self._check(_with_data_code()), f"; the inputs went up to {largest:,.0f}"
        else:
            result = self._check(self._intervention(change))
        remark += f"; on the CPU, as {_NO_FLOAT64}" * self._device_lacks(change)
        detail = result.what or ("" if result.loss is None else f"loss {result.loss:.4g}")
        return Outcome(result.finite, detail + remark, result.loss)

    def _rewritten(self, change: GuardOp | StableForm) -> Result:
        rewriting = self._intervention(change)
        result = self._check(rewriting)
        if not getattr(rewriting, "was_applied", False):
            raise NotRun(f"this {change.op.name} is part of a built-in function, or its operand is no tensor")
        return result

    def _with_epsilon(self, epsilon: float) -> Result:
        update = self.program.calls[0].func
        update.overrides = {"eps": epsilon}
        try:
            return self.run()
        finally:
            update.overrides = {}

    def _on_batch(self, change: WithoutSamples | OtherBatch, run: Callable[[Intervention], Result]) -> Result:
        if isinstance(change, OtherBatch):
            with self._replay.of(other_batch.program_on(change, self.program)):
                return run(_with_data_code())
        try:
            return run(SamplesReplaced(self._layout, change.samples))
        except NotRun:
            return run(SamplesReplaced(self._layout, change.samples, in_data_code=True))

    def _on_other_kernel(self, change: OnCpu | OtherKernel) -> tuple[Result, str]:
        pinned = kernels.PinnedToCpu(change, self.deadline) if isinstance(change, OnCpu) else None
        intervention = kernels.Switched(change, self._draws) if isinstance(change, OtherKernel) else pinned
        result = self._with_other_kernels(intervention) or Result(what="still disagrees with the CPU")
        left = pinned.left_on_device if pinned else {}
        if isinstance(change, OnCpu):
            if change.op is None:
                left.update(self._raw_kernels)
            change.check_moved(left, self._origin.op if self._origin and not result.finite else None)
        return result, f"; left on the device: {', '.join(left)}" * bool(left)

    def _intervention(self, change: Change, is_other_step: bool = False) -> Intervention:
        if isinstance(change, Upcast) and self._device_lacks(change):
            if change.modules or change.site or is_other_step:
                raise NotRun(_NO_FLOAT64)
            return PrecisionOnCpu(change, self._draws)
        if isinstance(change, (Upcast, SwapDtype)):
            return Precision(change, Draws() if is_other_step else self._draws)
        if isinstance(change, GuardOp):
            guard = guards.guard_for(change.op, change.variant)
            assert guard is not None
            return guards.Guarded(change, guard)
        if isinstance(change, StableForm):
            found = stable_forms.rewrite(change.site, self.templates.stable, {})
            return StableForms(change.site.file, found[1] if found else ())
        if isinstance(change, OneDevice):
            return replicas.OnOneDevice(next((leaf.device for leaf in self.program.leaves), devices.CPU))
        if isinstance(change, FiniteMasks):
            return guards.FinitelyMasked()
        if isinstance(change, FillInputs):
            return InputsFilled()
        if isinstance(change, ResetState):
            return StateReset(self._is_garbage)
        assert isinstance(change, (AsItWas, Uncompiled))
        plain = Intervention()
        plain.prepares_batch = self.program.is_update or self.program.seeds is None or self.accelerator() is not None
        plain.uncompiled, plain.seed = isinstance(change, Uncompiled), change.seed
        return plain

    def advise(self, change: Change) -> Advice | None:
        if self._program is None or not self._program.calls or self._device_lacks(change):
            return None
        if isinstance(change, OtherKernel):
            return Advice(f"Use another kernel ({change.name}).", kernels.switches_for(change.op)[change.name].code)
        if isinstance(change, OnCpu) and not self.accelerator():
            return None
        guard = guards.guard_for(change.op, change.variant) if isinstance(change, GuardOp) else None
        if isinstance(change, GuardOp) and guard is not None and guard.example:
            return fix_text.of_replacement(change, guard, self._replay.world)
        if isinstance(change, Standardised):
            return set_up_fixes.standardise(self.program)
        if isinstance(change, Uncompiled):
            return fix_text.leave_uncompiled(self._program.compiled_calls())
        if isinstance(change, OptimizerEpsilon):
            update = self._program.calls[0].func
            epsilon = update.settings.get("eps") if isinstance(update, Update) else None
            if not isinstance(epsilon, (int, float)) or epsilon >= change.value:
                return None
        advice, given = (
            advise(change, self._origin, self.templates, self._program.is_update),
            self._origin and self._origin.given,
        )
        if advice is None or not isinstance(given, Input):
            return advice
        if isinstance(change, ResetState):
            return set_up_fixes.initialise(given, self._replay.world, advice)
        if isinstance(change, FillInputs):
            return set_up_fixes.fill_input(given, self.program, advice)
        return advice

    def optimisations(self) -> list[str]:
        return []

    def compiled_site(self) -> Site | None:
        return next((call.where.site for call in self.program.compiled_calls()), None)

    def save_capsule(self, folder: str, op: Op | None, manifest: dict[str, Any]) -> dict[str, Any]:
        isolated = self._isolated_ops.get(op) if op else None
        run = None if self._raw_kernels or self.is_split else self.run
        return write.save(folder, manifest, self.program, isolated, run, self.accelerator())


def _with_data_code() -> Intervention:
    plain = Intervention()
    plain.prepares_batch = True
    return plain


def _same_gradient(original: Tensor | None, replayed: Tensor | None) -> bool:
    if original is None or replayed is None or original.layout is not torch.strided:
        return original is replayed
    original, replayed = original.cpu(), replayed.cpu()
    return bool((original - replayed).abs().max() <= 1e-3 * replayed.abs().max()) if original.numel() else True
