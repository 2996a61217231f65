"""Faults of the set-up, in PyTorch's words: inputs that were never scaled, and state that was never initialised."""

from __future__ import annotations

import ast
import sys
from dataclasses import replace

from torch import Tensor, nn

from ...core.base.errors import NotRun
from ...core.patches import calls, settings
from ...core.patches.syntax import Edit
from ...core.replay.results import Advice
from ...core.trace.graph import Input
from ..base import internals, measure
from ..record.calls import Held
from ..record.program import Program
from ..replay.sandbox import World

_LARGEST_SCALED = 100
_SELECTIONS = ("__getitem__", "index_select", "to", "float", "cuda")


def _unscaled(program: Program) -> Held:
    models = (call for call in program.calls if call.modules is not None and call.modules.has_parameters)
    for held in (held for call in models for held in call.held if not held.tensor.requires_grad):
        tensor = held.tensor
        if measure.floats_of(tensor) is tensor and tensor.dim() > 1 and tensor.numel() and measure.is_finite(tensor):
            largest = tensor.abs().flatten(1).amax(1)
            if largest.median() > _LARGEST_SCALED:
                return held
    raise NotRun("the inputs are of an ordinary size")


def _table_behind(held: Held, program: Program) -> Held:
    """The whole data set, where the batch is a selection of its rows."""
    while held in program.made_by and program.made_by[held][0].name in _SELECTIONS:
        held = program.made_by[held][0].held[0]
    return held


def _standardised(values: Tensor) -> Tensor:
    return (values - values.mean(0)) / (values.std(0) + 1e-6)


def on_standardised_inputs(program: Program) -> tuple[Program, float]:
    """And the largest input."""
    held = _unscaled(program)
    table = _table_behind(held, program)
    table = held if table.is_stale or table.tensor.shape[1:] != held.tensor.shape[1:] else table
    alike = [
        each for call in program.with_makers(program.calls) for each in call.held if each.identity == table.identity
    ]
    made_by = {each: maker for each, maker in program.made_by.items() if each not in alike}
    scaled = replace(
        program, made_by=made_by, substitutes=dict.fromkeys(alike, _standardised(table.tensor)), extend=None
    )
    return scaled, float(held.tensor.abs().max())


def standardise(program: Program) -> Advice:
    table, summary = _table_behind(_unscaled(program), program), "Standardise the inputs."
    name = next((name for name, value in vars(sys.modules["__main__"]).items() if value is table.tensor), None)
    edits: list[Edit] = []
    for script in settings.scripts_of(()) if name else ():
        made = script.assignments(str(name), script.tree)[-1:]
        if made and isinstance(made[0], ast.Assign) and script.parents[made[0]] is script.tree:
            edits = script.insert(made[0], [f"{name} = ({name} - {name}.mean(0)) / ({name}.std(0) + 1e-6)"], after=True)
    return Advice(
        summary,
        "x = (x - x.mean(0)) / (x.std(0) + 1e-6)  # with the whole data set's mean and standard deviation",
        tuple(edits),
    )


def bad_state(world: World) -> dict[str, tuple[nn.Module, Tensor]]:
    """By name, each weight and buffer of the step's models that holds NaN."""
    return {
        world.name_of(module, name): (module, tensor)
        for module in world.called()
        for table in internals.members_of(module)[1:]
        for name, tensor in table.items()
        if tensor is not None
        and not nn.parameter.is_lazy(tensor)
        and measure.floats_of(tensor) is not None
        and measure.has_nan(tensor)
    }


def initialise(given: Input, world: World, advice: Advice) -> Advice:
    """After `to_empty`. Any values make a step finite, and a table needs its own, so that fix is not tried."""
    bad = bad_state(world)
    tables = [name for name, (_, tensor) in bad.items() if not isinstance(tensor, nn.Parameter)]
    script, site = calls.own_script(given.site), given.site
    emptied = calls.calls_at(script, site, ["to_empty"]) if script and site and given.bad_from_start else []
    statement = script.statement_at(site.line) if script and site else None
    if script is None or statement is None or len(emptied) != 1 or not isinstance(statement, ast.Expr):
        return replace(advice, is_untried=bool(tables) and given.bad_from_start)
    model = script.text(emptied[0].func.value)  # type: ignore[attr-defined]
    if not tables:
        owners = {name.rpartition(".")[0]: module for name, (module, _) in bad.items()}
        lines = [
            f"{_spelled(model, path, world.is_root(module))}.reset_parameters()" for path, module in owners.items()
        ]
        can_reset = all(hasattr(module, "reset_parameters") for module in owners.values())
        return replace(advice, edits=tuple(script.insert(statement, lines, after=True)) if can_reset else ())
    made = [each for each in script.assignments(model, script.scope_of(statement)) if isinstance(each, ast.Assign)]
    summary = "Recompute every buffer after to_empty: a checkpoint does not hold the non-persistent ones."
    lines = (
        [
            f"for name, buffer in {script.text(made[0].value)}.named_buffers():",
            f"    {model}.get_buffer(name).copy_(buffer)",
        ]
        if made
        else []
    )
    return Advice(
        summary, edits=tuple(script.insert(statement, lines, after=True)) if len(made) == 1 else (), is_untried=True
    )


def _spelled(model: str, path: str, is_root: bool) -> str:
    return (
        model if is_root else model + "".join(f"[{part}]" if part.isdigit() else f".{part}" for part in path.split("."))
    )


def fill_input(given: Input, program: Program, advice: Advice) -> Advice | None:
    """In the argument of a model. None if a label is bad too: 0 is no label."""
    bad = [(call, held) for call in program.calls for held in call.held if not measure.is_finite(held.tensor)]
    if not all(call.modules is not None and call.modules.has_parameters for call, _ in bad):
        return None
    script, site = calls.own_script(given.site), given.site
    if script is None or site is None or site.span is None or len(bad) != 1:
        return advice
    (call, held), made = bad[0], [node for node in script.at(site, script.nodes) if isinstance(node, ast.Call)]
    place = next((at for at, each in enumerate(call.template[0][1:]) if each is held), None)
    if (
        len(made) != 1
        or place is None
        or len(made[0].args) != len(call.template[0]) - 1
        or isinstance(made[0].args[place], ast.Starred)
    ):
        return advice
    return replace(advice, edits=tuple(script.wrap(made[0].args[place], "{0}.nan_to_num(0.0, 0.0, 0.0)")))
