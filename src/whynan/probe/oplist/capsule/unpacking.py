"""What `whynan replay` runs on a capsule that `packing` wrote."""

from __future__ import annotations

import math
import time
from typing import Any

import numpy as np

from ...core.capsule.archive import MOST_LIVE_BYTES, CapsuleError
from ...core.capsule.saving import judge_step, or_reason
from ...core.trace.graph import Op
from ..base import arrays
from ..base.nodes import CPU, Framework, Node, Place
from ..replay.isolated_op import IsolatedOp

_OP_CHECK_SECONDS = 10.0
_FEWEST_RUNS, _MOST_RUNS = 3, 2000


def replay(
    framework: Framework, manifest: dict[str, Any], stored: dict[str, bytes], asked: str | None
) -> dict[str, Any]:
    device, recorded = framework.choose_device(asked), manifest["recorded"]
    # Built before anything runs, so that one forbidden op stops all of it.
    op, step = (manifest[part] and _Program(framework, manifest[part], stored, device) for part in ("op", "step"))
    places = {"device": device} if device == CPU else {"device": device, "cpu": CPU}
    with np.errstate(all="ignore"):
        return {
            "device": device,
            "environment": framework.describe_stack([] if device == CPU else [device]),
            "op": op and or_reason(op.try_first, recorded),
            "step": step and {label: or_reason(step.try_all, place, recorded) for label, place in places.items()},
        }


class _Program:
    def __init__(self, framework: Framework, program: dict[str, Any], stored: dict[str, bytes], device: str) -> None:
        self._framework, self._program, self._stored = framework, program, stored
        self._nodes = [self._node(op, device) for op in program["ops"]]

    def _node(self, op: dict[str, Any], device: str) -> Node:
        if not all(isinstance(view, dict) and "memory" in view for view in (*op["args"], *op["results"])):
            raise CapsuleError("has an op whose argument is not a tensor")
        node = self._framework.unpack_op(op["name"], op["kwargs"], device)
        node.place = Place("forward" if op.get("phase") == "forward" else "backward")
        return node

    def _load(self, view: dict[str, Any]) -> Any:
        memory = self._program["memories"][view["memory"]]
        if memory["array"] is None or math.prod(view["shape"]) != memory["size"]:
            raise CapsuleError("reads a tensor that nothing made")
        dtype = self._framework.bfloat16 if memory["dtype"] == "bfloat16" else memory["dtype"]
        return np.frombuffer(self._stored[memory["array"]], dtype).reshape(view["shape"]).copy()

    def try_first(self, recorded: dict[str, Any]) -> dict[str, Any]:
        if not self._nodes:
            raise CapsuleError("holds an empty program")
        isolated = IsolatedOp(self._nodes[0], [self._load(view) for view in self._program["ops"][0]["args"]], [])
        isolated.seen = isolated.run()
        # A fault that comes and goes needs many more tries than one that is always there.
        runs = _MOST_RUNS if recorded.get("cause") == "hardware" else _FEWEST_RUNS
        op_check = isolated.op_check(
            Op(0, isolated.node.name, "forward", []), time.monotonic() + _OP_CHECK_SECONDS, runs
        )
        return {
            "runs": op_check.runs,
            "broken": op_check.broken,
            "cpu_sound": op_check.cpu_sound,
            "detail": op_check.detail,
        }

    def try_all(self, device: str, recorded: dict[str, Any]) -> dict[str, Any]:
        ops, checked = self._program["ops"], self._program["checked"]
        last_use = {view["memory"]: at for at, op in enumerate((*ops, {"args": checked})) for view in op["args"]}
        made: dict[int, Any] = {}

        def read(view: dict[str, Any]) -> Any:
            return made[view["memory"]] if view["memory"] in made else self._load(view)

        for index, (node, op) in enumerate(zip(self._nodes, ops)):
            results = node.compute([read(view) for view in op["args"]], device, {})
            made.update((view["memory"], result) for view, result in zip(op["results"], results))
            made = {number: data for number, data in made.items() if last_use.get(number, 0) > index}
            if sum(data.nbytes for data in made.values()) > MOST_LIVE_BYTES:
                raise CapsuleError(f"needs more than {MOST_LIVE_BYTES >> 30} GB at once")
        return judge_step(arrays.norm(map(read, checked)), recorded)
