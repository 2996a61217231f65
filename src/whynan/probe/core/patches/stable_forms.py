"""Formulas that have an equal and stable form. One matcher reads the source, and the calls of a replay."""

from __future__ import annotations

import ast
from collections.abc import Mapping
from functools import partial
from typing import Any, Callable, NamedTuple, Optional, Sequence, Tuple

from ..base.locations import Site
from . import calls
from .syntax import Edit, Script, number_of

# Gives the name and the operands of the call that made a value.
CallOf = Callable[[Any], Optional[Tuple[str, Sequence[Any]]]]
LOGS = ("log", "log1p")


class Form(NamedTuple):
    function: str
    operand: Any
    is_negated: bool = False
    # The value whose call has the axis.
    with_axis: Any = None


def match(name: str, operand: Any, call_of: CallOf, is_one: Callable[[Any], bool]) -> Form | None:
    """For a call of one of `LOGS`."""

    def inside(value: Any, *names: str) -> Any:
        call = call_of(value)
        return call[1][0] if call and call[0] in names and call[1] else None

    if name == "log1p":
        return None if (x := inside(operand, "exp")) is None else Form("softplus", x)
    outer, operands = call_of(operand) or ("", ())
    if outer == "add" and len(operands) == 2:
        for one, other in (operands, operands[::-1]):
            if is_one(one) and (x := inside(other, "exp")) is not None:
                return Form("softplus", x)
    if (
        outer == "sub"
        and len(operands) == 2
        and is_one(operands[0])
        and (x := inside(operands[1], "sigmoid")) is not None
    ):
        return Form("log_sigmoid", x, is_negated=True)
    if (x := inside(operand, "sigmoid")) is not None:
        return Form("log_sigmoid", x)
    if (x := inside(operand, "softmax")) is not None:
        return Form("log_softmax", x, with_axis=operand)
    if (terms := inside(operand, "sum", "reduce_sum")) is not None and (x := inside(terms, "exp")) is not None:
        return Form("logsumexp", x, with_axis=operand)
    return None


def rewrite(
    site: Site, functions: Mapping[str, str], modules: Mapping[str, str]
) -> tuple[str, list[int], list[Edit]] | None:
    """The form at the site; and the lines and edits for all in its function, which would fail next."""
    script = calls.own_script(site)
    if script is None:
        return None
    forms = {node: form for node in script.nodes if (form := _form_of(script, node)) and form.function in functions}
    own = next((node for node in script.at(site, forms)), None)
    if own is None:
        return None
    nodes = [node for node in forms if script.scope_of(node) is script.scope_of(own)]
    nodes = [node for node in nodes if not any(other in nodes for other in script.ancestors(node))]
    edits = []
    for node in nodes:
        function, imports = script.in_own_names(functions[forms[node].function], modules)
        edits += [*imports, script.replace(node, f"{function}({_arguments(script, forms[node])})")]
    lines = [line for node in nodes for line in range(script.start(node)[0], script.end(node)[0] + 1)]
    return forms[own].function, lines, list(dict.fromkeys(edits))


def _form_of(script: Script, node: ast.AST) -> Form | None:
    name, operands = calls.call_of(script, node) or ("", [])
    if name not in LOGS or len(operands) != 1:
        return None
    form = match(name, operands[0], partial(_call_behind, script, node), lambda each: number_of(each) == 1)
    if form is None or (form.function == "logsumexp" and _arguments(script, form) == script.text(form.operand)):
        return None
    return form if node in script.ancestors(form.operand) or _is_unchanged(script, form.operand, node) else None


def _call_behind(script: Script, user: ast.AST, node: ast.AST) -> tuple[str, list[ast.expr]] | None:
    return calls.call_of(script, _value_of(script, user, node))


def _value_of(script: Script, user: ast.AST, node: ast.AST) -> ast.AST:
    """A variable that is assigned once stands for its value."""
    made = script.assignments(node.id, script.scope_of(user)) if isinstance(node, ast.Name) else []
    is_plain = len(made) == 1 and isinstance(made[0], ast.Assign) and script.end(made[0]) < script.start(user)
    return made[0].value if is_plain else node  # type: ignore[attr-defined]


def _is_unchanged(script: Script, operand: ast.AST, user: ast.AST) -> bool:
    """It is to be read again further down, so it must be a name that still means the same."""
    if not isinstance(operand, ast.Name):
        return False
    made = script.assignments(operand.id, script.scope_of(user))
    return not any(script.start(operand) < script.end(each) < script.start(user) for each in made)


def _arguments(script: Script, form: Form) -> str:
    text = script.text(form.operand)
    if form.is_negated:
        text = f"-({text})" if isinstance(form.operand, (ast.BinOp, ast.IfExp, ast.UnaryOp)) else f"-{text}"
    call = form.with_axis and _value_of(script, form.with_axis, form.with_axis)
    if not isinstance(call, ast.Call):
        return text
    others = [script.text(each) for each in (calls.call_of(script, call) or ("", []))[1][1:]]
    return ", ".join([text, *others, *(f"{each.arg}={script.text(each.value)}" for each in call.keywords)])
