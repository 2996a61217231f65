"""Run a command with the probe in it, follow its evidence, and report."""

import subprocess
from pathlib import Path
from typing import Any

from whynan.launch import signals, tap
from whynan.launch.command import environment_with_probe, start
from whynan.launch.spool import Spool
from whynan.probe.core.settings import FOUND_EXIT_STATUS, Settings
from whynan.render.live import LiveView
from whynan.report import build_report, needs_log, with_log, with_stack_problems
from whynan.store import RunFolder

_LOOK_EVERY_SECONDS = 0.1
# Longer than the ranks wait for each other to save their evidence.
_RANKS_GRACE_SECONDS = 7


def run_watched(command: list[str], out: Path, **choices: Any) -> int:
    """`choices` are the probe's `Settings`. Returns whynan's exit status, negative for a signal that killed it."""
    folder = RunFolder.create(out)
    settings = Settings(str(folder.path), **choices)
    environment, stop = environment_with_probe(settings), settings.stop
    output = tap.Tap() if tap.is_needed(command) else None
    options: dict[str, Any]
    words, options = output.around(command, environment) if output else (command, {"env": environment})
    with signals.relayed() as relay, LiveView(settings.budget_seconds) as view:
        # The command keeps the terminal, and every descriptor that whynan was given.
        relay.child = child = start(words, close_fds=False, **options)
        if output:
            output.start()
        stopped_by_log, log_source = False, output or Spool(folder.path)
        while not signals.has_ended(child, _LOOK_EVERY_SECONDS):
            relay.pass_on()
            if folder.refresh():
                _follow_evidence(folder, command, child, view, stop)
            if stop and needs_log(folder.processes(), is_tapped=output is not None) and log_source.is_fatal:
                stopped_by_log = True
                signals.end_tree(child)
            if output:
                output.follow_window_size()
        folder.refresh()
        is_read = needs_log(folder.processes(), is_tapped=output is not None)
        log = log_source.finish() if output or is_read else None
        report = build_report(folder.processes(), folder.marks(), command, child.returncode)
        report["stopped"] = stopped_by_log or (stop and any(process["finding"] for process in folder.processes()))
        report["remedies"] = settings.remedies
        if report["heal"] and report["heal"]["remedies"]:
            report["heal"]["remedies_file"] = folder.save_remedies([*settings.remedies, *report["heal"]["remedies"]])
        report = with_log(report, log) if log and is_read else with_stack_problems(report)
        folder.publish(report)
        view.finish(report, lambda: folder.publish(report, with_page=report["finding"] is not None))
    return FOUND_EXIT_STATUS if report["status"] == "nonfinite" else child.returncode


def _follow_evidence(
    folder: RunFolder, command: list[str], child: "subprocess.Popen[bytes]", view: LiveView, stop: bool
) -> None:
    report = build_report(folder.processes(), set(), command, exit_status=None)
    view.update(report)
    stands = any(process["finding"] for process in folder.processes())
    if stands and not report["activity"] and not view.has_shown_finding:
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
