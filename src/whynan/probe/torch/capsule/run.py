"""What `whynan replay` runs in the interpreter that has PyTorch."""

from __future__ import annotations

import time
from typing import Any

import torch

from ...core.base.errors import NotRun
from ...core.capsule.saving import judge_step, or_reason
from ...core.trace.graph import Op
from ..base import devices, measure
from ..replay.isolated_op import IsolatedOp
from .unpacking import Unpacker, op_named

_OP_CHECK_SECONDS = 10.0
_FEWEST_RUNS, _MOST_RUNS = 3, 2000


def replay(manifest: dict[str, Any], arrays: dict[str, bytes], asked_device: str | None) -> dict[str, Any]:
    device = _choose_device(asked_device)
    results: dict[str, Any] = {"device": str(device), "environment": devices.describe_stack([device])}
    results["op"] = results["step"] = None
    for program in filter(None, (manifest["op"], manifest["step"])):
        for op in program["ops"]:
            op_named(op["name"])  # before anything runs, so that one forbidden op stops all of it
    if manifest["op"]:
        results["op"] = or_reason(_try_op, Unpacker(manifest["op"], arrays, device), manifest["recorded"])
    if manifest["step"]:
        results["step"] = {
            label: or_reason(_try_step, Unpacker(manifest["step"], arrays, place), manifest["recorded"])
            for label, place in (("device", device), ("cpu", devices.CPU))[: 1 + devices.is_accelerator(device)]
        }
    return results


def _choose_device(asked: str | None) -> torch.device:
    asked = asked or devices.available()[0]
    try:
        probe = torch.zeros(1).to(asked)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise NotRun(f"There is no device {asked} here ({str(error).splitlines()[0][:200]}).") from None
    if probe.is_meta:
        raise NotRun("The meta device holds no values.")
    return probe.device


def _try_op(unpacker: Unpacker, recorded: dict[str, Any]) -> dict[str, Any]:
    isolated = unpacker.first_op()
    if recorded.get("compiled") is True:
        return _try_compiled(isolated)
    isolated.seen = isolated.run()
    # A fault that comes and goes needs many more tries than one that is always there.
    op, until = Op(0, isolated.name, "forward", []), time.monotonic() + _OP_CHECK_SECONDS
    op_check = isolated.op_check(
        op, until, keep_trying=_MOST_RUNS if recorded.get("cause") == "hardware" else _FEWEST_RUNS
    )
    return {
        "runs": op_check.runs,
        "broken": op_check.broken,
        "cpu_sound": op_check.cpu_sound,
        "detail": op_check.detail,
    }


def _try_compiled(isolated: IsolatedOp) -> dict[str, Any]:
    func = isolated.func
    result = torch.compile(lambda args, kwargs: func(*args, **kwargs))(isolated.args, isolated.kwargs)
    objection = isolated.reference().objection_to(isolated.outputs_in(result))
    return {"runs": 1, "broken": int(bool(objection)), "cpu_sound": True, "detail": objection or "", "compiled": True}


def _try_step(unpacker: Unpacker, recorded: dict[str, Any]) -> dict[str, Any]:
    return judge_step(measure.total(measure.read([], unpacker.run())[1]), recorded)
