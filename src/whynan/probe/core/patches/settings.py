"""Edits of settings, wherever the script has written them: the learning rate, the dtype, a mask's infinity."""

from __future__ import annotations

import ast
import math
import os
import re
import sys
from collections.abc import Iterable

from ..base.locations import Site, is_users_file
from .syntax import Edit, Script, name_of, number_of, script_at, written

_RATE = re.compile(r"(.*_)?(lr|learning_rate)0?(_(max|base|init|peak))?", re.IGNORECASE)
_OPTIMIZER = re.compile(r"(sgd|adam\w*|rmsprop|adagrad|nadam|radam|lion|lamb|\w*muon)(optimizer)?", re.IGNORECASE)
_CLIPS = re.compile(r"clip_(grad|by_global_norm|by_norm)|clip(norm|value)|max_grad_norm|grad(ient)?_clip")
# By the setting of a library: what it becomes for bfloat16.
_BFLOAT16_WORDS = {"fp16": "bf16", "16-mixed": "bf16-mixed", "16-true": "bf16-true", "mixed_float16": "mixed_bfloat16"}


def scripts_of(sites: Iterable[Site | None]) -> list[Script]:
    """The user's files that these are in, and the one that was run."""
    main = getattr(sys.modules.get("__main__"), "__file__", None)
    files = [site.file for site in sites if site is not None] + ([os.path.abspath(main)] if main else [])
    return [script for file in dict.fromkeys(files) if is_users_file(file) and (script := script_at(file))]


def clips_gradients(scripts: list[Script]) -> bool:
    words = (getattr(node, "arg", None) or name_of(node) for script in scripts for node in script.nodes)
    return any(map(_CLIPS.search, words))


def rates_in(scripts: list[Script]) -> list[tuple[Script, ast.AST, float]]:
    return [
        (script, node, number)
        for script in scripts
        for node in script.nodes
        if (number := number_of(node)) and _is_rate(script, node)
    ]


def lower_rate(scripts: list[Script], rate: float | None, divisor: float, update: str = "") -> list[Edit]:
    """`rate` is the one in force, which the command line may have set. `update` is the line that used it."""
    found = [each for each in rates_in(scripts) if rate is None or math.isclose(each[2], rate, rel_tol=1e-5)]
    found = [each for each in found if _label_of(*each[:2]) in re.findall(r"\w+", update)] or found
    if len({number for _, _, number in found}) != 1:
        return []
    return [script.replace(node, written(float(f"{number / divisor:.3g}"))) for script, node, number in found]


def _is_rate(script: Script, node: ast.AST) -> bool:
    parent = script.parents[node]
    if isinstance(parent, ast.Call):
        return bool(_OPTIMIZER.fullmatch(name_of(parent))) and node is next(filter(number_of, parent.args), None)
    return bool(_RATE.fullmatch(_label_of(script, node)))


def _label_of(script: Script, node: ast.AST) -> str:
    """The keyword, key, option or variable that is given this value."""
    parent = script.parents[node]
    holder = script.parents.get(parent)
    if isinstance(parent, ast.keyword):
        if parent.arg == "default" and isinstance(holder, ast.Call) and holder.args:
            return str(getattr(holder.args[-1], "value", "")).strip("-").replace("-", "_")
        return parent.arg or ""
    if isinstance(parent, ast.Dict) and node in parent.values:
        return str(getattr(parent.keys[parent.values.index(node)], "value", ""))
    if isinstance(parent, (ast.Assign, ast.AnnAssign)):
        return name_of(parent.targets[0] if isinstance(parent, ast.Assign) else parent.target)
    if isinstance(parent, ast.Tuple) and isinstance(holder, ast.Assign) and isinstance(holder.targets[0], ast.Tuple):
        return next((name_of(name) for name, each in zip(holder.targets[0].elts, parent.elts) if each is node), "")
    if isinstance(parent, ast.arguments) and node in parent.defaults:
        return parent.args[parent.defaults.index(node) - len(parent.defaults)].arg
    return ""


def to_bfloat16(scripts: list[Script]) -> list[Edit]:
    """Every place that asks for float16, in the framework's words or a trainer's."""
    return [edit for script in scripts for node in script.nodes for edit in _as_bfloat16(script, node)]


def _as_bfloat16(script: Script, node: ast.AST) -> list[Edit]:
    parent = script.parents.get(node)
    if isinstance(parent, (ast.Dict, ast.Compare, ast.List, ast.Set)):  # a table of choices, or a test
        return []
    if isinstance(node, ast.Attribute) and node.attr in ("float16", "half"):
        library = script.imports.get(name_of(node.value), "")
        is_method = node.attr == "half" and isinstance(parent, ast.Call) and parent.func is node
        line, column = script.end(node)
        is_dtype = bool(library) and library != "numpy"
        return [script.between((line, column - len(node.attr)), (line, column), "bfloat16")] * (is_method or is_dtype)
    if isinstance(node, ast.Constant) and isinstance(node.value, str) and node.value in {*_BFLOAT16_WORDS, "float16"}:
        is_setting = node.value == "mixed_float16" or re.search("precision|dtype", _label_of(script, node).lower())
        new = script.text(node).replace(node.value, _BFLOAT16_WORDS.get(node.value, "bfloat16"))
        return [script.replace(node, new)] * bool(is_setting)
    if not isinstance(node, ast.Call):
        return []
    for keyword in node.keywords:
        if keyword.arg == "fp16" and getattr(keyword.value, "value", None) is True:
            line, column = script.start(keyword.value)
            return [script.between((line, column - 5), (line, column), "bf16=")] * ("fp16=True" in script.text(node))
        if keyword.arg == "precision" and number_of(keyword.value) == 16:
            return [script.replace(keyword.value, '"bf16-mixed"')]
    has_dtype = len(node.args) > 1 or any(each.arg in ("dtype", None) for each in node.keywords)
    if name_of(node) == "autocast" and not has_dtype and "enabled=False" not in script.text(node):
        dtype, imports = script.in_own_names("torch.bfloat16", {"torch": "torch"})
        return [*imports, *script.with_keyword(node, "dtype", dtype)]
    return []


def finite_masks(sites: Iterable[Site], value: str) -> list[Edit]:
    """Each -inf that is written in the statements at these sites. That of a def is the whole function."""
    edits = []
    for site in sites:
        script = script_at(site.file) if is_users_file(site.file) else None
        if script is not None and (statement := script.statement_at(site.line)) is not None:
            edits += [script.replace(node, value) for node in ast.walk(statement) if _is_minus_infinity(script, node)]
    return list(dict.fromkeys(edits))


def _is_minus_infinity(script: Script, node: ast.AST) -> bool:
    is_candidate = isinstance(node, (ast.UnaryOp, ast.Call))
    return is_candidate and bool(re.fullmatch(r"""-(\w+\.)?inf|-float\(.inf.\)|float\(.-inf.\)""", script.text(node)))
