"""Save a finding's capsule, and the standalone script beside it."""

from __future__ import annotations

import os
from typing import Any, Callable, Dict, Protocol

from ..base.errors import NotRun
from ..base.files import private_file
from . import archive

SCRIPT_NAME = "reproduce.py"
Program = Dict[str, Any]


class Packed(Protocol):
    program: Program
    arrays: dict[str, bytes]


def save(
    folder: str, manifest: dict[str, Any], parts: dict[str, Callable[[], Packed]], script_for: Callable[[Program], str]
) -> dict[str, Any]:
    """`parts` packs the "op" and the "step". Returns the paths, and what had to be left out."""
    packed, left_out = {}, {}
    for part, pack in parts.items():
        try:
            packed[part] = pack()
        except (archive.Unpackable, NotRun, RuntimeError) as reason:
            left_out[part] = str(reason).splitlines()[0]
    if not packed:
        raise NotRun(left_out["step"])
    programs = {part: packed[part].program if part in packed else None for part in parts}
    arrays = {name: content for each in packed.values() for name, content in each.arrays.items()}
    os.makedirs(folder, exist_ok=True)
    path, script = os.path.join(folder, archive.NAME), None
    archive.write(path, {**manifest, **programs}, arrays)
    if "op" in packed:
        script = os.path.join(folder, SCRIPT_NAME)
        with private_file(script) as file:  # it spells out the op's scalar arguments
            file.write(script_for(packed["op"].program).encode())
    return {"path": path, "script": script, "left_out": left_out}


def or_reason(action: Callable[..., dict[str, Any]], *args: Any) -> dict[str, Any]:
    """For the replay of a capsule, whose arguments are a stranger's and whose kernels this device may lack."""
    try:
        return action(*args)
    except archive.CapsuleError:
        raise
    except Exception as error:
        reason = str(error) if isinstance(error, NotRun) else f"{type(error).__name__}: {error}"
        return {"not_run": reason.splitlines()[0][:200]}


def judge_step(norm: float, recorded: dict[str, Any]) -> dict[str, Any]:
    """`norm` is that of the replayed loss and gradients."""
    ceiling = recorded.get("gradient_ceiling")
    if not norm < float("inf"):
        return {"sound": False, "detail": "the loss or a gradient is not finite"}
    if isinstance(ceiling, float) and norm > ceiling:
        return {"sound": False, "detail": f"gradient norm {norm:.3g}"}
    return {"sound": True, "detail": ""}
