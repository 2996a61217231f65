"""Read the user's source, and spell a fix as an edit of it. Whatever is quoted has its secrets masked."""

from __future__ import annotations

import ast
import linecache
import re
from collections.abc import Collection
from functools import lru_cache

from . import secrets
from .locations import Site

_OPERATORS = {ast.Div: "div", ast.Pow: "pow", ast.Mod: "remainder", ast.Mult: "mul"}
_NAMESPACES = {"torch", "F", "functional", "linalg", "special", "th", "tf", "math", "jnp", "lax", "ops", "K", "nn"}
_NEEDS_NO_BRACKETS = (ast.Name, ast.Attribute, ast.Call, ast.Subscript)


def text_of(site: Site) -> str:
    return "".join(text for _, text in context_of(site, 0)).strip()


def is_quoted_by(site: Site, quote: str) -> bool:
    """A mask in the quote stands for anything, so it also outlives a change of the secret."""
    return secrets.hidden_in(quote, linecache.getline(site.file, site.line).strip()) is not None


def context_of(site: Site, reach: int = 3) -> list[tuple[int, str]]:
    lines = linecache.getlines(site.file)
    masked = _masked_lines("".join(lines))
    numbers = range(max(1, site.line - reach), min(site.line + reach, len(lines)) + 1)
    return [(number, masked[number - 1].rstrip()) for number in numbers]


@lru_cache(maxsize=8)
def _masked_lines(source: str) -> list[str]:
    """The file is read from its top, since the name that gives a secret away may be many lines above it."""
    return secrets.mask_source(source).split("\n")


def with_operand_wrapped(site: Site, calls: Collection[str], operand: int, wrapper: str) -> str | None:
    """The site's line with `wrapper.format(operand)` for an operand, if the line plainly makes one of `calls`."""
    source = "".join(linecache.getlines(site.file))
    try:
        nodes = [node for node in ast.walk(ast.parse(source)) if isinstance(node, (ast.expr, ast.AugAssign))]
    except SyntaxError:  # the file was edited during the run
        return None
    if site.span:
        nodes = [n for n in nodes if (n.lineno, n.end_lineno, n.col_offset, n.end_col_offset) == site.span]
    matches = [_operands(node, calls) for node in nodes if node.lineno <= site.line <= (node.end_lineno or 0)]
    targets = [operands[operand] for operands in matches if len(operands) > operand]
    if len(targets) != 1 or targets[0].lineno != targets[0].end_lineno or isinstance(targets[0], ast.Constant):
        return None
    target = targets[0]
    line = linecache.getline(site.file, target.lineno).encode()  # columns count UTF-8 bytes
    before, text, after = (
        part.decode()
        for part in (
            line[: target.col_offset],
            line[target.col_offset : target.end_col_offset],
            line[target.end_col_offset :],
        )
    )
    if not isinstance(target, _NEEDS_NO_BRACKETS):
        text = f"({text})" if wrapper.lstrip("(").startswith("{0}") else text
        opens_call = before[-2:-1].isidentifier() or before[-2:-1] in (")", "]")
        if before.endswith("(") and after.startswith(")") and not opens_call:
            before, after = before[:-1], after[1:]
    above = "".join(linecache.getlines(site.file)[: target.lineno - 1])
    return _masked_lines(above + before + wrapper.format(text) + after)[target.lineno - 1].strip()


def _operands(node: ast.AST, calls: Collection[str]) -> list[ast.expr]:
    if isinstance(node, ast.BinOp) and _OPERATORS.get(type(node.op)) in calls:
        return [node.left, node.right]
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div) and "rdiv" in calls:  # a number over a tensor
        return [node.right, node.left]
    if isinstance(node, ast.AugAssign) and _OPERATORS.get(type(node.op)) in calls:
        return [node.target, node.value]
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in calls:
        owner = node.func.value
        is_namespace = getattr(owner, "id", None) in _NAMESPACES or getattr(owner, "attr", None) in _NAMESPACES
        return list(node.args) if is_namespace else [owner, *node.args]
    return []


def tiny_literal(site: Site, below: float) -> float | None:
    """An epsilon on this line that a narrow dtype rounds to 0."""
    code = linecache.getline(site.file, site.line).partition("#")[0]
    numbers = map(float, re.findall(r"(?<![\w.])\d+\.?\d*[eE]-\d+", code))
    return next((number for number in numbers if 0 < number < below), None)
