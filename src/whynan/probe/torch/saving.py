"""Save a finding's capsule, and the standalone script beside it."""

from __future__ import annotations

import os
from typing import Any, Callable

import torch

from ..core import capsule
from ..core.lab import NotRun
from . import devices, reproducer
from .calls import size_in_bytes
from .packing import Packer, StepPacker, Unpackable, pack_op
from .program import Program
from .replay import Intervention, Result
from .specimen import Specimen


def save(
    folder: str,
    manifest: dict[str, Any],
    program: Program,
    specimen: Specimen | None,
    run: Callable[[Intervention], Result],
    device: str | None,
) -> dict[str, Any]:
    """Returns the paths, and what had to be left out."""
    packers: dict[str, Packer] = {}
    left_out = {}
    for part, pack in (("op", lambda: _pack_op(specimen)), ("step", lambda: _pack_step(program, run, device))):
        try:
            packers[part] = pack()
        except (Unpackable, NotRun, RuntimeError) as reason:
            left_out[part] = str(reason).splitlines()[0]
    if not packers:
        raise NotRun(left_out["step"])
    stack = devices.describe_stack([torch.device(device or "cpu")])
    recorded = {**manifest["recorded"], "gradient_ceiling": program.gradient_ceiling}
    programs = {part: packers[part].program if part in packers else None for part in ("op", "step")}
    arrays = {name: content for packer in packers.values() for name, content in packer.arrays.items()}
    os.makedirs(folder, exist_ok=True)
    path, script = os.path.join(folder, capsule.NAME), None
    capsule.write(
        path, {**manifest, "framework": "torch", "environment": stack, "recorded": recorded, **programs}, arrays
    )
    if "op" in packers:
        script = os.path.join(folder, reproducer.NAME)
        flaky = recorded["cause"] == "hardware"
        with open(script, "w", encoding="utf-8") as file:
            file.write(
                reproducer.script_for(
                    packers["op"].program, device or "cpu", stack["software"], recorded["compiled"], flaky
                )
            )
    return {"path": path, "script": script, "left_out": left_out}


def _pack_op(specimen: Specimen | None) -> Packer:
    if specimen is None:
        raise Unpackable("no single op is guilty")
    return pack_op(specimen)


def _pack_step(program: Program, run: Callable[[Intervention], Result], device: str | None) -> Packer:
    if sum(map(size_in_bytes, program.leaves)) > capsule.MOST_STEP_BYTES:
        raise Unpackable(f"the weights are larger than {capsule.MOST_STEP_BYTES >> 20} MB")
    packing = StepPacker(on_accelerator=device is not None)
    packing.prepares_batch = program.is_update
    try:
        run(packing)
    except NotRun as reason:
        raise packing.problem or reason from None
    if not packing.packer.program["checked"]:
        raise Unpackable("the step ends in an exception")
    return packing.packer
