"""`whynan run` inside a notebook or a program: `with whynan.watch():` and the `%%whynan` cell magic."""

import ast
import os
import sys
from pathlib import Path
from types import TracebackType
from typing import Any

from whynan.base.schema import Report, finding_of
from whynan.probe import startup
from whynan.probe.core.base.patcher import Halt, Patcher
from whynan.probe.core.base.settings import DEFAULT_BUDGET_SECONDS, Settings
from whynan.probe.core.base.stop_policy import AT_FINDING
from whynan.render import console, ending, formats, terminal
from whynan.report.build import build_report, with_stack_problems
from whynan.report.run_folder import RunFolder
from whynan.report.to_apply import with_files


class NonFiniteError(Exception):
    """`finding` and `report` are as in report.json."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report, self.finding = report, finding_of(report)

    def __str__(self) -> str:
        finding = self.finding
        return console.plain(f"{finding['cause']} at step {finding['step']}: {finding['summary']}").plain

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of a traceback through whynan. The report above it has the line."""
        return [f"NonFiniteError: {self}"]


class watch:
    """Watch the training inside a `with` block. At the first harmful NaN or Inf, explain it and raise NonFiniteError.

    `budget` is the time for the experiments, in seconds. After the block, `report` holds what report.json does.
    """

    _is_open = False

    def __init__(self, out: str | os.PathLike[str] = "whynan-out", budget: float = DEFAULT_BUDGET_SECONDS) -> None:
        self.report: Report | None = None
        self._out, self._budget = Path(out), budget
        self._visit: tuple[RunFolder, Patcher] | None = None

    def __enter__(self) -> "watch":
        if not watch._is_open and "_whynan_probe" not in sys.modules:  # else the run is watched already
            self._visit = folder, patcher = RunFolder.create(self._out), Patcher(is_temporary=True)
            watch._is_open = True
            startup.start(Settings(str(folder.path), AT_FINDING, self._budget), patcher)
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        if self._visit is None:
            return
        (folder, patcher), self._visit, watch._is_open = self._visit, None, False
        is_halted = isinstance(error, Halt)
        patcher.leave(None if is_halted else error)
        folder.refresh()
        report = build_report(folder.processes(), folder.marks() | {"python"}, [], int(error is not None))
        self.report = report = with_files(
            with_stack_problems({**report, "stopped": report["finding"] is not None}), folder
        )
        _show(report, folder)
        if error is not None and is_halted:
            error.__traceback__ = None  # its frames hold the step's tensors
        if report["finding"]:
            raise NonFiniteError(report) from (None if is_halted else error)


def _show(report: Report, folder: RunFolder) -> None:
    ipython = sys.modules.get("IPython")
    if report["finding"] and hasattr(ipython and ipython.get_ipython(), "kernel"):
        from whynan.render import html, pages

        text = {"text/plain": str(NonFiniteError(report)), "text/html": html.fragment(pages.page_of(report))}
        sys.modules["IPython.display"].display(text, raw=True)
    elif report["finding"]:
        console.show(terminal.finding_in_full(report))
    if report["probe_failure"]:
        console.say(terminal.probe_failure(report))
    console.say(terminal.closing_line(report, folder.publish(report, formats.draw_page if report["finding"] else None)))
    for line in ending.load_lines(report):
        console.console().print(line, soft_wrap=True)


def load_ipython_extension(shell: Any) -> None:
    from IPython.core.magic_arguments import MagicArgumentParser

    parser = MagicArgumentParser("%%whynan")
    parser.add_argument("--out", default="whynan-out")
    parser.add_argument("--budget", type=float, default=DEFAULT_BUDGET_SECONDS)

    def whynan(line: str, cell: str) -> Any:
        """Watch the training in this cell, and explain its first harmful NaN or Inf. Takes --out and --budget."""
        options = parser.parse_argstring(line)
        source = "\n" + shell.transform_cell(cell)  # the magic's own line counts
        name = shell.compile.cache(source, shell.execution_count)
        body = ast.parse(source, name).body
        last = body.pop() if body and isinstance(body[-1], ast.Expr) else None
        with watch(options.out, options.budget):
            exec(compile(ast.Module(body, []), name, "exec"), shell.user_ns)
            if isinstance(last, ast.Expr):
                return eval(compile(ast.Expression(last.value), name, "eval"), shell.user_ns)
        return None

    shell.register_magic_function(whynan, "cell")
