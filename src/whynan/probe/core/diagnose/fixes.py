"""Which fixes are worth trying for a cause, smallest first."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator

from ..detect.symptom import SAVED_COPY
from ..patches.stable_forms import LOGS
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
    Standardised,
    SwapDtype,
    Uncompiled,
    Upcast,
    WithoutSamples,
)
from ..replay.guards import bounds_for
from ..trace.failure_kinds import Kind
from ..trace.graph import FUNCTION, LARGEST_IN_8_BITS, SIXTEEN_BIT, Op
from .facts import (
    COLLECTIVE,
    COMM_HOOK,
    CPU,
    FINITE,
    NONFINITE,
    OWN_GRADIENTS,
    REPLAY,
    STANDARDISED,
    WITHOUT_SAMPLES,
    Facts,
    Fix,
)
from .faulty_rank import REDUCTION
from .onset import BATCH, BUFFER

_ILL_CONDITIONED = 1e7
_MOST_FEEDERS = 12
_LINK_CURES = (
    "Turn IOMMU and PCIe ACS off in the BIOS, and update the driver. Each is known to corrupt copies between cards.",
    "Test the links with `whynan burn`; under torchrun it tests the all-reduce too.",
)
_LOGS_OF = {
    "sigmoid": "Work on logits: use a log-sigmoid, or a cross-entropy that takes logits, in place of log(sigmoid(x)).",
    "softmax": "Use a log-softmax in place of log(softmax(x)).",
    "exp": "Use logsumexp or softplus in place of a logarithm of exponentials.",
}


def ladders(cause: str, facts: Facts) -> Iterator[list[Change]]:
    """Each ladder is one idea at growing reach. Its first rung that works is the fix."""
    op = facts.origin.op if facts.origin else None
    faulty = facts.faulty_op(cause)
    if facts.bad_link or facts.thin_shard:
        yield [OneDevice()]
    if cause == "backend" and facts.miscompiled:
        yield [Uncompiled(only=facts.faulty_optimisation), Uncompiled()]
    elif cause == "backend" and not (faulty and faulty.is_transfer):
        if facts.curing_kernel is not None:
            yield [facts.curing_kernel]
        yield [OnCpu(faulty), OnCpu(faulty, every_shape=True), OnCpu()]
    elif cause == "hardware":
        yield [AsItWas()]
    elif cause == "state":
        yield [ResetState()]
    elif cause == "divergence" and facts.growth.weights_grew:
        yield [LowerRate(10), LowerRate(100), LowerRate(1000)]
    elif cause == "data" and facts.outcome(STANDARDISED) == FINITE:
        yield [Standardised()]
    elif cause == "data":
        if facts.samples and len(facts.samples) < facts.batch.size and not leaving_out(facts):
            yield [WithoutSamples(tuple(facts.samples))] * (not facts.fails_only_together)
        yield from _guards(facts, op)
        if facts.batch.nonfinite and facts.failure is None:
            yield [FillInputs()]
    elif cause == "math":
        yield from _stable_forms(facts, op)
        yield from _guards(facts, op)
    elif cause == "precision" and op is not None and facts.origin is not None:
        dtype = facts.origin.value.dtype
        if dtype in LARGEST_IN_8_BITS and not facts.curing_dtype:
            return
        if op.phase == "update":
            yield from _guards(facts, op)
            yield [Upcast(facts.curing_dtype or "float64")]
            return
        yield from _stable_forms(facts, op)
        yield [
            GuardOp(each, variant=at)
            for each in _feeders(op.subject)
            for at, bound in enumerate(bounds_for(each))
            if bound.dtype
        ]
        # float64 is a last resort for training, so at float32 a guard comes first.
        if dtype not in SIXTEEN_BIT:
            yield from _guards(facts, op)
        yield _widenings(op, facts.curing_dtype or "float64")
        if dtype == "float16":
            yield [SwapDtype("float16", "bfloat16")]
        if dtype in SIXTEEN_BIT and facts.failure and facts.failure.kind is not Kind.OVERFLOW:
            yield from _guards(facts, op)


def leaving_out(facts: Facts) -> list[Fix]:
    scan = facts.scan
    remedy = scan.to_remedy(facts.framework) if scan else None
    if scan is None or remedy is None:
        return []
    if facts.symptom.phase == "evaluation":
        remedy["name"] = "evaluation"
    is_tried = facts.outcome(WITHOUT_SAMPLES) == FINITE
    doubt = "" if scan.is_complete else f" Only {scan.checked:,} were checked; --scan-all checks them all."
    doubt = doubt or " Others fail only under some random augmentations." * bool(scan.unsteady)
    summary = remedy["summary"].replace("Leave out", "Repair or leave out") + doubt
    return [Fix(summary, tried=is_tried and not doubt, verified=is_tried and not doubt, remedy=remedy)]


def _guards(facts: Facts, op: Op | None) -> Iterator[list[Change]]:
    if op is None or facts.failure is None:
        return
    matrix = facts.worst_conditioned
    # The inverse of such a matrix is finite garbage, which breaks some later op.
    if (
        matrix is not None
        and matrix is not op
        and matrix.index < op.index
        and (matrix.condition or 0) > _ILL_CONDITIONED
    ):
        yield [GuardOp(matrix.subject)]
    if op.phase == "update" and facts.failure.kind is Kind.SINGULAR:
        yield [OptimizerEpsilon(1e-8), OptimizerEpsilon(1e-4), OptimizerEpsilon(1e-3)]
    if facts.failure.kind is Kind.MASKED:
        yield [GuardOp(op.subject)] * ("softmax" in op.subject.kind)
        yield [FiniteMasks()]
        return
    guarded = op.subject
    if facts.failure.kind is not Kind.SINGULAR:  # what overflows may be a power or a product of an exponential
        guarded = next((each for each in _feeders(op) if each.kind == "exp"), guarded)
    variants = [at for at, bound in enumerate(bounds_for(guarded)) if not bound.dtype] or [0] * (
        not bounds_for(guarded)
    )
    yield [GuardOp(guarded, everywhere, at) for at in variants for everywhere in (False, True)]


def _feeders(op: Op) -> list[Op]:
    """It, and the nearest ops behind it in the same function."""
    found = [op]
    for each in found:
        makers = (value.producer for value in each.inputs if value.producer and value.producer not in found)
        found += [maker for maker in makers if _function_of(maker) == _function_of(op) and len(found) < _MOST_FEEDERS]
    return found


def _function_of(op: Op) -> object:
    return op.inner_site and (op.inner_site.file, op.inner_site.function)


def _stable_forms(facts: Facts, op: Op | None) -> Iterator[list[Change]]:
    if op is not None and facts.origin is not None:
        logs = [each for each in (op.subject, *facts.origin.path[:4]) if each.kind in LOGS]
        yield [StableForm(site, op.subject) for each in (*logs[:1], op.subject)[:1] if (site := each.inner_site)]


def leaves_out(fix: Fix) -> bool:
    return fix.remedy is not None and fix.remedy["action"] == "leave_out"


def _widenings(op: Op, dtype: str) -> list[Change]:
    ladder: list[Change] = []
    if op.module:
        # Repeated blocks tend to overflow one after another.
        alike = re.sub(r"(?<![^.])\d+(?![^.])", "*", op.module)
        parent = alike.rpartition(".")[0]
        ladder += [Upcast(dtype, modules=pattern) for pattern in dict.fromkeys((op.module, alike, parent)) if pattern]
    if op.inner_site:
        at_site = [Upcast(dtype, site=op.inner_site), Upcast(dtype, site=op.inner_site, whole_function=True)]
        ladder = [*at_site, *ladder] if op.inner_site == op.site else [*ladder, *at_site]
    return [*ladder, Upcast(dtype)]


def untried(cause: str, facts: Facts, is_clipped: bool) -> list[Fix]:
    """Sound advice that one step's replay cannot test."""
    op = facts.origin.op if facts.origin else None
    if cause == "distributed":
        return _link_fixes(facts)
    advice = []
    if facts.thin_shard:
        advice.append("Drop the last, short batch of each epoch, so that every replica gets several samples.")
    if op is not None and op.kind == FUNCTION and cause != "divergence":
        advice.append(f"{op.name} has kernels of its own. Try plain ops in its place.")
    if cause == "divergence":
        if not facts.growth.weights_grew:
            advice.append("The weights barely grew. Limit what did grow: a state carried between steps, or the inputs.")
        if not facts.fixes:
            advice.append("Lower the learning rate, or warm it up, and resume from before the loss began to grow.")
        advice += ["Clip the gradient norm."] * (not is_clipped and not facts.cures)
        advice += ["Standardise inputs and targets, if they are not."] * (facts.onset is None)
    elif facts.symptom.kind == SAVED_COPY:
        advice.append("Check the sign and the factor of the update that writes that copy, and keep it in float32.")
    elif facts.onset is not None and cause in ("data", "state"):
        advice += ["Find the extreme value in the data of that step, and repair it."] * (
            not facts.records and facts.onset.trigger in (BATCH, BUFFER)
        )
    elif cause in ("data", "unknown") and facts.origin and facts.origin.given and facts.origin.given.computed_at:
        advice.append(
            f"Check what is computed at and from {facts.origin.given.computed_at} for NaN and Inf, as it is made."
        )
    elif facts.is_spread_of_a_lone_sample and cause in ("data", "math"):
        advice.append("If this is the last, short batch of an epoch, drop it.")
    elif cause == "data" and facts.outcome(WITHOUT_SAMPLES) != FINITE and not leaving_out(facts):
        if facts.batch.size > 1 and len(facts.samples or ()) == facts.batch.size:
            advice.append("Every sample is affected, so look for a bad feature or a fault in the preparation.")
        else:
            advice.append("Filter such samples out of the data set, or skip the batch when it has one.")
    elif facts.failure and facts.failure.kind is Kind.WRITTEN and op is not None and op.phase == "update":
        advice.append("Check the learning rate and its schedule, and the optimizer's other settings.")
    elif cause == "precision" and facts.origin and facts.origin.value.dtype in LARGEST_IN_8_BITS:
        advice.append("Scale the operand by its largest value, and clamp it to that range, before the cast.")
    elif cause == "precision" and op is None and facts.is_overflow_of_a_sum:
        advice.append("Clear the gradients after each update. If you accumulate N passes, divide the loss by N.")
        advice.append("Keep the weights in float32, and use lower precision only in the forward pass.")
    elif cause in ("precision", "math") and op is not None:
        advice += _stable_formula(op.subject)
    elif cause == "backend":
        if facts.outcome(CPU) == NONFINITE:
            advice.append("Resume from weights that were saved before the fault.")
        advice.append("Try another version of the framework or the driver, and send its makers the saved script.")
    elif cause == "hardware":
        advice.append("Test the card with `whynan burn`, or run `whynan replay` on the capsule with another card.")
        advice.append("Set the card to stock clocks, and check its cooling and power.")
    elif cause == "unknown" and facts.origin and facts.origin.may_come_from:
        advice.append(f"Keep the result of {facts.origin.may_come_from} in tensors, and run again to have it traced.")
    elif cause == "unknown":
        advice.append("Run again with the same seeds. The same bad step points to the script, another to the machine.")
    return [Fix(summary) for summary in advice]


def _link_fixes(facts: Facts) -> list[Fix]:
    if facts.faulty_rank is None or facts.faulty_rank.kind != REDUCTION:
        return [Fix(cure) for cure in _LINK_CURES]
    fixes = []
    through_hook = facts.outcome(COMM_HOOK) == NONFINITE or facts.outcome(OWN_GRADIENTS) == NONFINITE
    if facts.outcome("without_hook") == FINITE and through_hook and facts.outcome(COLLECTIVE) == FINITE:
        fixes.append(Fix("Reduce the gradients without the comm hook.", tried=True, verified=True))
    if facts.outcome(OWN_GRADIENTS) == NONFINITE and NONFINITE not in map(facts.outcome, (COLLECTIVE, COMM_HOOK)):
        return [*fixes, Fix("Reduce in bfloat16 or float32, or scale the loss down.")]
    if facts.outcome(REPLAY) == FINITE:
        fixes.append(Fix("Train on one device until the link is repaired.", tried=True, verified=True))
    return [*fixes, Fix("Avoid direct copies between cards.", "NCCL_P2P_DISABLE=1"), *map(Fix, _LINK_CURES)]


def _stable_formula(op: Op) -> list[str]:
    if op.kind == "mul" and any(map(math.isinf, op.scalars)):
        return [
            "Put the infinity in place with a masked fill or a `where`. A product gives NaN wherever the mask is 0."
        ]
    if op.kind == "exp":
        return ["Subtract the maximum before exp, or use the library's softmax, logsumexp or softplus."]
    if op.kind == "linalg_logdet":
        return ["If the determinant may be negative, as a Jacobian's can, take its absolute value's log with slogdet."]
    if op.kind != "log":
        return []
    producer = op.inputs[0].producer
    for _ in range(3):
        if producer is None:
            break
        if producer.kind in _LOGS_OF:
            return [_LOGS_OF[producer.kind]]
        producer = next((operand.producer for operand in producer.inputs if operand.producer), None)
    return []
