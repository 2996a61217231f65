"""A replay's ops as a capsule's programs."""

from __future__ import annotations

from typing import Any, Callable
from weakref import WeakKeyDictionary

import numpy as np

from ...core.capsule import archive, saving
from ...core.capsule.archive import Unpackable
from ..base import arrays
from ..base.nodes import CPU, Cell, Ending, Framework, Node
from ..replay.isolated_op import IsolatedOp
from ..replay.walk import Intervention, Proceed
from . import reproducer


class Packer(Intervention):
    """The results of ops that a capsule may not run, and random draws, are stored as data."""

    def __init__(self, part: str, most_bytes: int) -> None:
        self.program: dict[str, Any] = {"memories": [], "ops": [], "checked": []}
        self.arrays: dict[str, bytes] = {}
        self._part, self._most_bytes, self._bytes = part, most_bytes, 0
        self._views: WeakKeyDictionary[Cell, dict[str, Any]] = WeakKeyDictionary()

    def apply(self, proceed: Proceed, node: Node, inputs: list[Cell]) -> list[Cell]:
        outputs = proceed(node, inputs)
        is_plain = all(arrays.dtype_of(cell.data) in archive.ITEM_BYTES for cell in (*inputs, *outputs))
        if is_plain and node.settings is not None and not node.is_random and node.place.phase != "update":
            self.add(node, inputs, outputs)
        return outputs

    def add(self, node: Node, inputs: list[Cell], outputs: list[Cell]) -> None:
        if len(self.program["ops"]) >= archive.MOST_OPS:
            raise Unpackable(f"it has more than {archive.MOST_OPS:,} ops")
        args = [self.view(cell) for cell in inputs]
        results = [self.view(cell, stored=False) for cell in outputs]
        op = {"name": node.name, "args": args, "kwargs": node.settings, "results": results, "phase": node.place.phase}
        self.program["ops"].append({**op, "kind": node.kind})

    def view(self, cell: Cell, stored: bool = True) -> dict[str, Any]:
        if cell not in self._views:
            data, memories = cell.data, self.program["memories"]
            name = f"arrays/{self._part}-{len(memories)}.bin" if stored else None
            if name is not None:
                self._bytes += data.nbytes
                if self._bytes > self._most_bytes:
                    raise Unpackable(f"its tensors are larger than {self._most_bytes >> 20} MB")
                self.arrays[name] = data.tobytes()
            strides = [int(np.prod(data.shape[axis + 1 :])) for axis in range(data.ndim)]
            self._views[cell] = {"memory": len(memories), "shape": list(data.shape), "strides": strides, "offset": 0}
            memories.append({"dtype": data.dtype.name, "size": data.size, "on_host": False, "array": name})
        return self._views[cell]


def save(
    folder: str,
    manifest: dict[str, Any],
    framework: Framework,
    isolated: IsolatedOp | None,
    walk: Callable[[Intervention], Ending],
    device: str,
) -> dict[str, Any]:
    stack = framework.describe_stack([] if device == CPU else [device])
    is_flaky = manifest["recorded"]["cause"] == "hardware"
    return saving.save(
        folder,
        {**manifest, "framework": framework.name, "environment": stack},
        {"op": lambda: _pack_op(isolated), "step": lambda: _pack_step(walk, manifest["recorded"]["compiled"])},
        lambda program: reproducer.script_for(framework, program, device, stack["software"], is_flaky),
    )


def _pack_op(isolated: IsolatedOp | None) -> Packer:
    if isolated is None:
        raise Unpackable("no single op is at fault")
    if isolated.node.settings is None:
        raise Unpackable(f"{isolated.node.name} is not among the ops that a capsule may run")
    packer = Packer("op", archive.MOST_OP_BYTES)
    packer.add(isolated.node, list(map(Cell, isolated.inputs)), list(map(Cell, isolated.seen)))
    return packer


def _pack_step(walk: Callable[[Intervention], Ending], is_miscompiled: bool) -> Packer:
    if is_miscompiled:
        raise Unpackable("the fault is the compiler's, and a capsule of this framework runs its ops uncompiled")
    packer = Packer("step", archive.MOST_STEP_BYTES)
    ending = walk(packer)
    packer.program["checked"] = [packer.view(cell) for cell in (*ending.losses, *ending.gradients)]
    if not packer.program["checked"]:
        raise Unpackable("the step shows no loss and no gradients")
    return packer
