"""Each change as a sentence, with code in the framework's own words."""

from __future__ import annotations

from ..replay.changes import (
    AsItWas,
    Change,
    FillInputs,
    FiniteMasks,
    GuardOp,
    LowerRate,
    OnCpu,
    OneDevice,
    OptimizerEpsilon,
    ResetState,
    StableForm,
    SwapDtype,
    Upcast,
    WithoutSamples,
)
from ..replay.guards import bound_for
from ..replay.results import Advice
from ..replay.templates import CodeTemplates
from ..trace.origin import ALLOCATIONS, Origin, garbage_behind


def advise(change: Change, origin: Origin | None, templates: CodeTemplates, is_update: bool = False) -> Advice | None:
    if isinstance(change, GuardOp):
        return _guard(change, templates)
    if isinstance(change, StableForm):
        return Advice("Use the stable form.")
    if isinstance(change, Upcast):
        return _upcast(change, templates, is_update)
    if isinstance(change, OnCpu):
        return _on_cpu(change, templates)
    if isinstance(change, SwapDtype) and change.new in templates.all_in:
        summary = f"Use {change.new} in place of {change.old}. It has the range of float32, and needs no loss scaling."
        return Advice(summary, templates.all_in[change.new])
    if isinstance(change, FiniteMasks):
        return Advice("Mask with a large finite number in place of -inf.", templates.finite_mask)
    if isinstance(change, WithoutSamples):
        listed = ", ".join(map(str, change.samples[:8])) + ", ..." * (len(change.samples) > 8)
        return Advice(f"Remove or repair such samples in the data set (in this batch, at {listed}).")
    if isinstance(change, FillInputs):
        return Advice("Fill in the missing values when the data is read.", templates.fill_missing)
    if isinstance(change, ResetState):
        return _reset(origin and (garbage_behind(origin) or origin))
    if isinstance(change, OptimizerEpsilon):
        return Advice("Give the optimizer an epsilon that its dtype can hold.", f"eps={change.value:g}")
    if isinstance(change, AsItWas):
        return Advice("Retry the step. That gets past this fault, but the device's finite results are in doubt too.")
    if isinstance(change, OneDevice):
        return Advice("Train on one device.")
    if isinstance(change, LowerRate):
        return Advice(f"Divide the learning rate by {change.divisor:g}, and start again from good weights.")
    return None


def at_guarded_op(change: GuardOp, advice: str, code: str) -> Advice:
    site = change.op.inner_site
    if change.everywhere:
        return Advice(f"{advice}, at every {change.op.name} of the step.", code)
    return Advice(f"{advice}, at {site}." if site else f"{advice}, in {change.op.module or 'the step'}.", code)


def _guard(change: GuardOp, templates: CodeTemplates) -> Advice | None:
    bound = bound_for(change.op, change.variant)
    if bound is None or not templates.can_spell(bound):
        return None
    return at_guarded_op(change, bound.advice, templates.of_bound(bound).format("x"))


def _reset(origin: Origin | None) -> Advice:
    if origin is not None and origin.given is not None:
        name = f"{origin.given.role.value} {origin.given.name}".strip()
        values = "ordinary" if origin.given.is_garbage else "finite"
        return Advice(f"Give the {name} {values} values: initialise it, or load a good checkpoint.")
    if origin is not None and origin.op is not None and origin.op.kind not in ALLOCATIONS:
        return Advice("Reset that state, or load a good checkpoint.")
    return Advice("Allocate with zeros, or write every element before it is read.")


def _on_cpu(change: OnCpu, templates: CodeTemplates) -> Advice:
    if change.op is None:
        return Advice("Train on the CPU until the device's driver or libraries are repaired.")
    op = change.op.subject
    code, place = templates.on_cpu.format(op=op.name), (op.site or op.inner_site) if op.inner_site else op.module
    if change.every_shape or not place:
        return Advice(f"Run every {op.name} on the CPU.", code)
    return Advice(f"Run the {op.name} at {place}, and any of the same shapes, on the CPU.", code)


def _upcast(change: Upcast, templates: CodeTemplates, is_update: bool) -> Advice | None:
    dtype = change.dtype
    if dtype not in templates.part_in:
        return None
    code = templates.part_in[dtype]
    if is_update:
        return Advice(
            f"Keep the weights and the optimizer in {dtype}, and use lower precision only in the forward pass."
        )
    if change.modules:
        result = f", and leave its result in {dtype}" * templates.promotes
        return Advice(f"Run {change.modules} in {dtype}{result}.", code)
    if change.site is None:
        return Advice(f"Run the whole step in {dtype}.", templates.all_in[dtype])
    in_function = change.whole_function and change.site.function != "<module>"
    if change.whole_function and not in_function:
        return Advice(f"Compute {change.site}, and the lines that feed it, in {dtype}.", code)
    scope = f"all of {change.site.function}()" if in_function else str(change.site)
    return Advice(f"Compute {scope} in {dtype}.", code)
