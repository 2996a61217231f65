"""Run a command with the probe in it, follow its evidence, and report."""

import time
from functools import partial
from pathlib import Path
from typing import Any

from whynan.base.schema import Report
from whynan.launch import signals
from whynan.launch.command import environment_with_probe, start
from whynan.probe.core.base import stop_policy
from whynan.probe.core.base.settings import Settings
from whynan.render.formats import draw_page
from whynan.render.live import LiveView
from whynan.report.build import build_report, needs_log, with_log, with_stack_problems
from whynan.report.run_folder import REPORT_NAME, RunFolder
from whynan.report.to_apply import with_files
from whynan.run import tap
from whynan.run.alerts import Alerts
from whynan.run.current_page import CurrentPage
from whynan.run.spool import Spool

_LOOK_EVERY_SECONDS = 0.1


def run_watched(command: list[str], out: Path, on_finding: str | None = None, **choices: Any) -> int:
    """`choices` are the probe's `Settings`. Returns whynan's exit status, negative for a signal that killed it."""
    folder = RunFolder.create(out)
    settings = Settings(str(folder.path), **choices)
    environment = environment_with_probe(settings)
    alerts, page = Alerts(on_finding, folder.path / REPORT_NAME), CurrentPage(folder)
    so_far = partial(_report_so_far, folder, command, settings)
    output = tap.Tap() if tap.is_needed(command) else None
    options: dict[str, Any]
    words, options = output.around(command, environment) if output else (command, {"env": environment})
    with signals.relayed() as relay, LiveView(settings.budget_seconds) as view:
        # The command keeps the terminal, and every descriptor that whynan was given.
        relay.child = child = start(words, close_fds=False, **options)
        if output:
            output.start()
        log_source, log_policy = output or Spool(folder.path), stop_policy.LogStopPolicy(settings.stop)
        stopped_by_log = False
        while not signals.has_ended(child, _LOOK_EVERY_SECONDS):
            relay.pass_on()
            if folder.refresh() and _has_news(folder, command, view, alerts):
                folder.publish(report := so_far())
                alerts.send(report)
                page.hurry()
                # A run that is ending gets its verdict last, below what a launcher prints on its way out.
                if (
                    _has_standing_finding(folder, report)
                    and not view.has_shown(report)
                    and settings.stop != stop_policy.AT_FINDING
                ):
                    view.show_finding(report)
            page.refresh(so_far)
            view.tell_of_pauses(folder.pauses())
            if not stopped_by_log and needs_log(folder.processes(), is_tapped=output is not None):
                streak = log_source.fatal_streak
                may_be_watched = bool(streak) and not folder.processes() and "python" in folder.marks()
                if log_policy.is_due(streak, time.monotonic(), may_be_watched):
                    stopped_by_log = signals.ask_trainer_to_end(child)
            if output:
                output.follow_window_size()
        folder.refresh()
        is_read = needs_log(folder.processes(), is_tapped=output is not None)
        log = log_source.finish() if output or is_read else None
        report = build_report(folder.processes(), folder.marks(), command, child.returncode)
        report["stopped"] = report["stopped"] or stopped_by_log
        report["remedies"] = settings.remedies
        report = with_files(report, folder)
        report = with_log(report, log) if log and is_read else with_stack_problems(report)
        folder.publish(report)
        alerts.send(report)
        view.finish(report, lambda: folder.publish(report, draw_page if report["finding"] or page.was_drawn else None))
        alerts.finish()
        ends_in_nan = is_read and bool(log_source.fatal_streak)
    return _exit_status(report, child.returncode, settings.stop, ends_in_nan)


def _exit_status(report: Report, own_status: int, mode: str, log_ends_in_nan: bool) -> int:
    ended_dead = not report["weights_finite"] or log_ends_in_nan
    has_finding = report["status"] in ("nonfinite", "unstable")
    return stop_policy.exit_status(mode, own_status, has_finding, report["stopped"], ended_dead)


def _has_news(folder: RunFolder, command: list[str], view: LiveView, alerts: Alerts) -> bool:
    report = build_report(folder.processes(), set(), command, exit_status=None)
    view.update(report)
    return bool(alerts.news_in(report)) or (_has_standing_finding(folder, report) and not view.has_shown(report))


def _has_standing_finding(folder: RunFolder, report: Report) -> bool:
    return any(process["finding"] for process in folder.processes()) and not report["activity"]


def _report_so_far(folder: RunFolder, command: list[str], settings: Settings) -> Report:
    report = build_report(folder.processes(), set(), command, exit_status=None)
    return with_files(with_stack_problems({**report, "remedies": settings.remedies}), folder)
