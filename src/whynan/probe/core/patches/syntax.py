"""A source file's syntax tree, with the positions that an edit needs."""

from __future__ import annotations

import ast
import hashlib
import linecache
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple, Tuple

from ..base import secrets
from ..base.locations import Site

# A line from 1, and a column in characters.
Position = Tuple[int, int]
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Module)
_NEEDS_NO_BRACKETS = (ast.Name, ast.Attribute, ast.Call, ast.Subscript)


class Edit(NamedTuple):
    file: str
    start: Position
    end: Position
    text: str
    # Of the file as it was read, so that one which has changed since gets no patch.
    digest: str


def digest_of(lines: Iterable[str]) -> str:
    text = "\n".join(line.rstrip("\r\n") for line in lines)
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12]


def edited(lines: Sequence[str], edits: Iterable[Edit], newline: str = "\n") -> str:
    starts = [0]
    for line in lines:
        starts.append(starts[-1] + len(line))
    text = "".join(lines)
    for edit in sorted(edits, key=lambda edit: (edit.start, edit.end), reverse=True):
        start, end = (starts[line - 1] + column for line, column in (edit.start, edit.end))
        text = text[:start] + edit.text.replace("\n", newline) + text[end:]
    return text


def preview(edits: Sequence[Edit]) -> str:
    """The lines that the edits leave changed or new, with their secrets masked."""
    shown: list[str] = []
    for file in dict.fromkeys(edit.file for edit in edits):
        lines = linecache.getlines(file)
        after, before = edited(lines, [edit for edit in edits if edit.file == file]), set("".join(lines).split("\n"))
        pairs = zip(after.split("\n"), secrets.mask_source(after).split("\n"))
        shown += [masked.strip() for line, masked in pairs if line not in before]
    return "\n".join(dict.fromkeys(shown))


def script_at(file: str | None) -> Script | None:
    return _parsed(file, tuple(linecache.getlines(file))) if file else None


@lru_cache(maxsize=16)
def _parsed(file: str, lines: tuple[str, ...]) -> Script | None:
    try:
        return Script(file, lines) if lines else None
    except (SyntaxError, ValueError, RecursionError):  # the file was edited during the run
        return None


class Script:
    def __init__(self, file: str, lines: Sequence[str]) -> None:
        self.file, self._lines, self._digest = file, lines, digest_of(lines)
        self.tree = ast.parse("".join(lines))
        self.nodes = list(ast.walk(self.tree))
        self.parents = {child: node for node in self.nodes for child in ast.iter_child_nodes(node)}
        # By the name in this file: what it was imported as.
        self.imports: dict[str, str] = {}
        for node in self.nodes:
            if isinstance(node, ast.Import):
                for alias in node.names:
                    top = alias.name.partition(".")[0]
                    self.imports[alias.asname or top] = alias.name if alias.asname else top
            elif isinstance(node, ast.ImportFrom):
                self.imports.update({each.asname or each.name: f"{node.module}.{each.name}" for each in node.names})

    def _position(self, line: int, byte: int) -> Position:
        return line, len(self._lines[line - 1].encode()[:byte].decode())

    def start(self, node: ast.AST) -> Position:
        return self._position(node.lineno, node.col_offset)  # type: ignore[attr-defined]

    def end(self, node: ast.AST) -> Position:
        return self._position(node.end_lineno, node.end_col_offset)  # type: ignore[attr-defined]

    def text(self, node: ast.AST) -> str:
        return ast.get_source_segment("".join(self._lines), node) or ""

    def at(self, site: Site, nodes: Iterable[ast.AST]) -> list[ast.AST]:
        """Those that the site can mean. Without columns, that is all on its line."""
        placed = (node for node in nodes if isinstance(node, (ast.expr, ast.stmt)))
        on_line: list[ast.AST] = [node for node in placed if self.start(node)[0] <= site.line <= self.end(node)[0]]
        if site.span is None:
            return on_line
        # Python starts a method call that runs over several lines at the method's name.
        ending = [node for node in on_line if self.end(node) == self._position(site.span[1], site.span[3])]
        return [node for node in ending if self.start(node) == self._position(site.span[0], site.span[2])] or ending

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self.parents:
            node = self.parents[node]
            yield node

    def scope_of(self, node: ast.AST) -> ast.AST:
        return next(each for each in self.ancestors(node) if isinstance(each, _SCOPES))

    def statement_at(self, line: int) -> ast.stmt | None:
        """The innermost."""
        found = [n for n in self.nodes if isinstance(n, ast.stmt) and n.lineno <= line <= (n.end_lineno or 0)]
        return found[-1] if found else None

    def assignments(self, name: str, scope: ast.AST) -> list[ast.AST]:
        """Whatever binds the name there, in order."""
        stores = [n for n in self.nodes if isinstance(n, ast.Name) and n.id == name and isinstance(n.ctx, ast.Store)]
        return [self.parents[node] for node in sorted(stores, key=self.start) if self.scope_of(node) is scope]

    def between(self, start: Position, end: Position, text: str) -> Edit:
        return Edit(self.file, start, end, text, self._digest)

    def replace(self, node: ast.AST, text: str) -> Edit:
        return self.between(self.start(node), self.end(node), text)

    def wrap(self, node: ast.AST, template: str) -> list[Edit]:
        """`{0}` in the template stands for the node, which stays where it is, with its comments and line breaks."""
        start, end, text = self.start(node), self.end(node), self.text(node)
        before, _, after = template.partition("{0}")
        if not isinstance(node, _NEEDS_NO_BRACKETS):
            text = f"({text})"
            left, right = self._lines[start[0] - 1][: start[1]], self._lines[end[0] - 1][end[1] :]
            if re.search(r"(?<![\w)\]])\($", left) and right.startswith(")"):  # it has brackets of its own
                start, end = (start[0], start[1] - 1), (end[0], end[1] + 1)
                if not after.startswith("."):
                    return [
                        self.between(start, self.start(node), before),
                        self.between(self.end(node), end, after.replace("{0}", text)),
                    ]
            elif after.startswith(".") or not after.startswith((",", ")")):
                before, after = before + "(", ")" + after
        return [self.between(start, start, before), self.between(end, end, after.replace("{0}", text))]

    def with_keyword(self, call: ast.Call, name: str, value: str) -> list[Edit]:
        given = next((each for each in call.keywords if each.arg == name), None)
        if given is not None:
            return [self.replace(given.value, value)]
        line, column = self.end(call)
        inside = self.text(call)[:-1].rstrip()
        last = max((*call.args, *(each.value for each in call.keywords)), key=self.end, default=None)
        if (
            last is not None
            and self.end(last)[0] < line
            and ")" not in self._lines[self.end(last)[0] - 1][self.end(last)[1] :]
        ):
            return [self.between(self.end(last), self.end(last), f", {name}={value}")]
        separator = "" if last is None else " " if inside.endswith(",") else ", "
        return [self.between((line, column - 1), (line, column - 1), f"{separator}{name}={value}")]

    def insert(self, statement: ast.stmt, lines: Sequence[str], after: bool = False) -> list[Edit]:
        """Nothing, beside a statement that shares its line."""
        line, column = self.start(statement)
        indent = self._lines[line - 1][:column]
        if indent.strip():
            return []
        if after:
            last = self.end(statement)[0]
            place = last, len(self._lines[last - 1].rstrip("\n"))
            return [self.between(place, place, "".join(f"\n{indent}{each}" for each in lines))]
        return [self.between((line, 0), (line, 0), "".join(f"{indent}{each}\n" for each in lines))]

    def in_own_names(self, template: str, modules: Mapping[str, str]) -> tuple[str, list[Edit]]:
        """With the names that this file has for those modules, and the import of one that it lacks."""
        missing: list[str] = []

        def spelled(match: re.Match[str]) -> str:
            full = modules[match[1]]
            known = [(len(each), name) for name, each in self.imports.items() if f"{full}.".startswith(f"{each}.")]
            if not known:
                missing.append(f"import {full.partition('.')[0]}")
            length, name = max(known, default=(0, ""))
            return f"{name}{full[length:]}."

        text = re.sub(rf"(?<![\w.])({'|'.join(modules)})\.", spelled, template) if modules else template
        imports = [node for node in self.tree.body if isinstance(node, (ast.Import, ast.ImportFrom))]
        if missing and not imports:
            return text, [self.between((1, 0), (1, 0), missing[0] + "\n")]
        return text, self.insert(imports[-1], missing[:1], after=True) if missing else []


def name_of(node: ast.AST) -> str:
    """Of a variable or an attribute, or of what a call calls."""
    node = node.func if isinstance(node, ast.Call) else node
    return str(getattr(node, "attr", None) or getattr(node, "id", ""))


def number_of(node: ast.AST) -> float | None:
    return node.value if isinstance(node, ast.Constant) and type(node.value) in (int, float) else None  # type: ignore[return-value]


def written(number: float) -> str:
    """As people write a rate or an epsilon."""
    return f"{number:g}" if number >= 0.01 else re.sub(r"\.?0*e-0?", "e-", f"{number:e}")
