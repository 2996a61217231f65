"""Run a command with the probe in it, follow its evidence, and report."""

from pathlib import Path

from whynan.launch import signals
from whynan.launch.command import environment_with_probe, start
from whynan.probe.core.settings import DEFAULT_BUDGET_SECONDS, FOUND_EXIT_STATUS, Settings
from whynan.render.live import LiveView
from whynan.report import build_report
from whynan.store import RunFolder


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
    with signals.relayed() as relay, LiveView(budget_seconds) as view:
        # The command keeps the terminal, and every descriptor that whynan was given.
        relay.child = child = start(command, env=environment, close_fds=False)
        while not signals.has_ended(child):
            relay.pass_on()
            if not folder.refresh():
                continue
            report = build_report(folder, command, exit_status=None)
            view.update(report)
            if report["finding"] and not report["activity"] and not view.has_shown_finding:
                folder.publish(report)
                view.show_finding(report)
                # The guilty process ends itself. A shell or a launcher around it might carry on.
                if stop and not signals.has_ended(child, 1):
                    signals.end_tree(child)
        folder.refresh()
        report = build_report(folder, command, child.returncode)
        report["stopped"] = stop and report["finding"] is not None
        view.finish(report, folder.publish(report))
    return FOUND_EXIT_STATUS if report["finding"] else child.returncode
