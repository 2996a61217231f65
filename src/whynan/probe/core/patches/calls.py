"""Edits of one call or operator: a guard around an operand, or another keyword."""

from __future__ import annotations

import ast
from collections.abc import Collection, Mapping

from ..base.locations import Site, is_users_file
from .syntax import Edit, Script, name_of, script_at

_OPERATORS = {ast.Div: "div", ast.Pow: "pow", ast.Mod: "remainder", ast.Mult: "mul", ast.Add: "add", ast.Sub: "sub"}


def own_script(site: Site | None) -> Script | None:
    return script_at(site.file) if site is not None and is_users_file(site.file) else None


def call_of(script: Script, node: ast.AST) -> tuple[str, list[ast.expr]] | None:
    """Its name and its operands, whether it is written as a function, a method or an operator."""
    if isinstance(node, (ast.BinOp, ast.AugAssign)):
        operands = [node.left, node.right] if isinstance(node, ast.BinOp) else [node.target, node.value]
        return _OPERATORS.get(type(node.op), ""), operands
    if not isinstance(node, ast.Call):
        return None
    root = owner = node.func.value if isinstance(node.func, ast.Attribute) else None
    while isinstance(root, ast.Attribute):
        root = root.value
    is_function = owner is None or (isinstance(root, ast.Name) and root.id in script.imports and bool(node.args))
    return name_of(node), [*node.args] if owner is None or is_function else [owner, *node.args]


def calls_at(script: Script, site: Site, names: Collection[str]) -> list[ast.AST]:
    return script.at(site, (node for node in script.nodes if (call := call_of(script, node)) and call[0] in names))


def wrap_operand(
    site: Site, names: Collection[str], operand: int, template: str, modules: Mapping[str, str]
) -> list[Edit]:
    script = own_script(site)
    if script is None:
        return []
    template, edits = script.in_own_names(template, modules)
    targets = []
    for node in calls_at(script, site, {*names, *(["div"] if "rdiv" in names else [])}):
        name, operands = call_of(script, node) or ("", [])
        targets += operands[1:] if name not in names else operands[operand : operand + 1]  # a number over a tensor
    for target in targets:
        is_assigned = isinstance(getattr(target, "ctx", None), ast.Store)
        is_repeated = template.count("{0}") > 1 and any(isinstance(node, ast.Call) for node in ast.walk(target))
        if is_assigned or is_repeated or isinstance(target, (ast.Constant, ast.Starred)):
            return []
        edits += script.wrap(target, template) if "{0}" in template else [script.replace(target, template)]
    return edits if targets else []


def set_keyword(site: Site | None, names: Collection[str] | None, keyword: str, value: str) -> list[Edit]:
    """With no names, of the one call at the site."""
    script = own_script(site)
    if script is None or site is None:
        return []
    calls = [
        node
        for node in script.at(site, (n for n in script.nodes if isinstance(n, ast.Call)))
        if isinstance(node, ast.Call)
    ]
    calls = [call for call in calls if names is None or name_of(call) in names]
    if len(calls) != 1 or any(each.arg is None for each in calls[0].keywords):
        return []
    is_outdated = keyword == "correction" and (
        len(calls[0].args) > 2 or "unbiased" in [each.arg for each in calls[0].keywords]
    )
    return script.with_keyword(calls[0], *(("unbiased", "False") if is_outdated else (keyword, value)))
