"""Run a command with the probe in it, follow its evidence, and report."""

import subprocess
from pathlib import Path
from typing import Any

from whynan.launch import signals, tap
from whynan.launch.command import environment_with_probe, start
from whynan.probe.core.settings import DEFAULT_BUDGET_SECONDS, FOUND_EXIT_STATUS, Settings
from whynan.render.live import LiveView
from whynan.report import build_report, with_log, with_stack_problems
from whynan.store import RunFolder

_LOOK_EVERY_SECONDS = 0.05
# Longer than the ranks wait for each other to save their evidence.
_RANKS_GRACE_SECONDS = 7


def run_watched(
    command: list[str],
    out: Path,
    stop: bool = True,
    budget_seconds: float = DEFAULT_BUDGET_SECONDS,
    audit: bool = False,
) -> int:
    """Returns whynan's exit status, negative for the signal that killed the command."""
    folder = RunFolder.create(out)
    environment = environment_with_probe(Settings(str(folder.path), stop, budget_seconds, audit))
    output = tap.Tap() if tap.is_needed(command) else None
    options: dict[str, Any]
    words, options = output.around(command, environment) if output else (command, {"env": environment})
    with signals.relayed() as relay, LiveView(budget_seconds) as view:
        # The command keeps the terminal, and every descriptor that whynan was given.
        relay.child = child = start(words, close_fds=False, **options)
        if output:
            output.start()
        stopped_by_log = False
        while not signals.has_ended(child, _LOOK_EVERY_SECONDS):
            relay.pass_on()
            if folder.refresh():
                _follow_evidence(folder, command, child, view, stop)
            # What the probe sees outranks what a log says.
            if stop and output and not folder.processes() and output.is_fatal:
                stopped_by_log = True
                signals.end_tree(child)
            if output:
                output.follow_window_size()
        log = output.finish() if output else None
        folder.refresh()
        report = build_report(folder.processes(), folder.marks(), command, child.returncode)
        report["stopped"] = stopped_by_log or (stop and report["finding"] is not None)
        report = with_log(report, log) if log and not folder.processes() else with_stack_problems(report)
        view.finish(report, folder.publish(report))
    return FOUND_EXIT_STATUS if report["finding"] else child.returncode


def _follow_evidence(
    folder: RunFolder, command: list[str], child: "subprocess.Popen[bytes]", view: LiveView, stop: bool
) -> None:
    report = build_report(folder.processes(), set(), command, exit_status=None)
    view.update(report)
    if report["finding"] and not report["activity"] and not view.has_shown_finding:
        if stop:
            folder.publish(report)
            # The guilty process ends itself. A shell or a launcher around it might carry on, or restart it.
            # What a launcher prints on its way out is left to come first, so that the verdict stays on the screen.
            if not signals.has_ended(child, _RANKS_GRACE_SECONDS if report["ranks"] else 1):
                signals.end_tree(child)
        else:
            report = with_stack_problems(report)
            folder.publish(report)
            view.show_finding(report)
