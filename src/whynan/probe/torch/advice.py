"""Each change in PyTorch's words."""

from __future__ import annotations

from ..core import lab
from ..core.lab import Advice, Change
from ..core.origin import ALLOCATIONS, Origin
from . import guards
from .calls import COMPILED, Call


def advise(change: Change, origin: Origin | None, device_type: str, is_update: bool) -> Advice | None:
    if isinstance(change, lab.GuardOp):
        return guards.advise(change)
    if isinstance(change, lab.Widen):
        return _widen(change, device_type, is_update)
    if isinstance(change, lab.SwapDtype):
        return Advice(
            f"Use {change.new} in place of {change.old}. It has the range of float32, and needs no loss scaling.",
            f'torch.autocast("{device_type}", dtype=torch.{change.new})  # or model.to(torch.{change.new})',
        )
    if isinstance(change, lab.FiniteMasks):
        return Advice(
            "Mask with a large finite number in place of -inf.", "x.masked_fill(mask, -1e9)  # -1e4 in float16"
        )
    if isinstance(change, lab.WithoutSamples):
        listed = ", ".join(map(str, change.samples[:8])) + ", ..." * (len(change.samples) > 8)
        return Advice(f"Remove or repair such samples in the data set (in this batch, at {listed}).")
    if isinstance(change, lab.FillInputs):
        return Advice("Fill in the missing values when the data is read.", "x = torch.nan_to_num(x, 0.0, 0.0, 0.0)")
    if isinstance(change, lab.ResetState):
        if origin is not None and origin.given is not None:
            name = f"{origin.given.role.value} {origin.given.name}".strip()
            return Advice(f"Give the {name} finite values: initialise it, or load a sound checkpoint.")
        if origin is not None and origin.op is not None and origin.op.name not in ALLOCATIONS:
            return Advice("Reset that state, or load a sound checkpoint.")
        return Advice("Allocate with zeros, or write every element before it is read.", "torch.zeros(...)")
    if isinstance(change, lab.OptimizerEpsilon):
        return Advice("Give the optimizer an epsilon that its dtype can hold.", f"eps={change.value:g}")
    if isinstance(change, lab.AsItWas):
        return Advice("Retry the step. That gets past this fault, but the device's finite results are in doubt too.")
    if isinstance(change, lab.OneDevice):
        return Advice("Train on one device.")
    if isinstance(change, lab.LowerRate):
        return Advice(f"Divide the learning rate by {change.divisor:g}, and start again from sound weights.")
    return None


def _widen(change: lab.Widen, device_type: str, is_update: bool) -> Advice:
    dtype = change.dtype
    cast = "float" if dtype == "float32" else "double"
    code = f"x.{cast}()  # each operand"
    if dtype == "float32":
        code += f', and under autocast: with torch.autocast("{device_type}", enabled=False): ...'
    if is_update:
        return Advice(f"Keep the weights and the optimizer in {dtype}, and narrow only the forward pass with autocast.")
    if change.modules:
        return Advice(f"Run {change.modules} in {dtype}, and leave its result in {dtype}.", code)
    if change.site is None:
        return Advice(f"Run the whole step in {dtype}.", f"model.{cast}()  # and no autocast")
    in_function = change.whole_function and change.site.function != "<module>"
    if change.whole_function and not in_function:
        return Advice(f"Compute {change.site}, and the lines that feed it, in {dtype}.", code)
    scope = f"all of {change.site.function}()" if in_function else str(change.site)
    return Advice(f"Compute {scope} in {dtype}.", code)


def leave_uncompiled(calls: list[Call]) -> Advice | None:
    names = list(dict.fromkeys(call.name.replace(COMPILED, "", 1) for call in calls))
    if not names:
        return None
    return Advice(
        f"Leave {', '.join(names)} uncompiled.", 'torch.compiler.set_stance("force_eager")  # or drop torch.compile'
    )
