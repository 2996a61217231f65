"""What a PyTorch finding puts into its capsule."""

from __future__ import annotations

from typing import Any, Callable

import torch

from ...core.base.errors import NotRun
from ...core.capsule import archive, saving
from ...core.capsule.archive import Unpackable
from ..base import devices
from ..record.calls import size_in_bytes
from ..record.program import Program
from ..replay.intervention import Intervention, Result
from ..replay.isolated_op import IsolatedOp
from . import reproducer
from .packing import Packer, StepPacker, pack_op


def save(
    folder: str,
    manifest: dict[str, Any],
    program: Program,
    isolated: IsolatedOp | None,
    run: Callable[[Intervention], Result] | None,
    device: str | None,
) -> dict[str, Any]:
    stack = devices.describe_stack([torch.device(device or "cpu")])
    recorded = {**manifest["recorded"], "gradient_ceiling": program.gradient_ceiling}
    flaky = recorded["cause"] == "hardware"
    return saving.save(
        folder,
        {**manifest, "framework": "torch", "environment": stack, "recorded": recorded},
        {"op": lambda: _pack_op(isolated), "step": lambda: _pack_step(program, run, device)},
        lambda op: reproducer.script_for(op, device or "cpu", stack["software"], recorded["compiled"], flaky),
    )


def _pack_op(isolated: IsolatedOp | None) -> Packer:
    if isolated is None:
        raise Unpackable("no single op is at fault")
    return pack_op(isolated)


def _pack_step(program: Program, run: Callable[[Intervention], Result] | None, device: str | None) -> Packer:
    if run is None:
        raise Unpackable("it runs kernels that are not PyTorch's")
    if sum(map(size_in_bytes, program.leaves)) > archive.MOST_STEP_BYTES:
        raise Unpackable(f"the weights are larger than {archive.MOST_STEP_BYTES >> 20} MB")
    packing = StepPacker(on_accelerator=device is not None)
    packing.prepares_batch = program.is_update
    try:
        run(packing)
    except NotRun as reason:
        raise packing.problem or reason from None
    if not packing.packer.program["checked"]:
        raise Unpackable("the step ends in an exception")
    return packing.packer
