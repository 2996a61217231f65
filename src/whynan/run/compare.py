"""Run a command on the accelerator and then on the CPU, from the same seeds."""

import subprocess
from pathlib import Path

from whynan.base.errors import UsageError
from whynan.base.schema import Json
from whynan.launch import signals
from whynan.launch.command import environment_with_probe, start
from whynan.probe.core.base.settings import Settings
from whynan.probe.core.base.stop_policy import NEVER
from whynan.render.console import say
from whynan.report import compare_stacks
from whynan.report.build import build_report
from whynan.report.run_folder import RunFolder

_SEED = 0
# ROCm honours CUDA's variable too, unless its own is set.
_HIDE_CARDS = {"CUDA_VISIBLE_DEVICES": "-1", "HIP_VISIBLE_DEVICES": "-1"}


def run_on_both(command: list[str], out: Path, steps: int) -> list[tuple[str, Json]]:
    on_device = _run(command, out / "device", steps, cpu_only=False)
    cards = compare_stacks.cards_of(on_device["environment"])
    if not cards:
        raise UsageError("The script trained on the CPU, so there is no accelerator to compare it with.")
    on_cpu = _run(command, out / "cpu", steps, cpu_only=True)
    if compare_stacks.cards_of(on_cpu["environment"]):
        raise UsageError("The script could not be kept off its accelerator, so there is no CPU run to compare with.")
    return [(cards[0]["device"], on_device), ("cpu", on_cpu)]


def _run(command: list[str], out: Path, steps: int, cpu_only: bool) -> Json:
    folder = RunFolder.create(out)
    # No experiments: they would take time, and use up the calls between one fault and the next.
    settings = Settings(str(folder.path), stop=NEVER, budget_seconds=0, steps=steps, seed=_SEED, cpu_only=cpu_only)
    environment = {
        "PYTHONHASHSEED": str(_SEED),
        **environment_with_probe(settings),
        **(_HIDE_CARDS if cpu_only else {}),
    }
    log = folder.path / "output.log"
    log.touch(mode=0o600)
    say(f"running up to {steps:,} steps on the {'CPU' if cpu_only else 'accelerator'}. Its output goes to {log}")
    with log.open("wb") as output, signals.relayed() as relay:
        relay.child = child = start(command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        while not signals.has_ended(child):
            relay.pass_on()
    if relay.was_signalled:
        signals.exit_as(child.returncode or 1)
    folder.refresh()
    report = build_report(folder.processes(), folder.marks(), command, child.returncode)
    folder.publish(report)
    if report["status"] == "unwatched" or not report["steps_watched"]:
        raise UsageError(f"That run cannot be compared: {report['unwatched_because'] or 'it took no step'}. See {log}")
    return dict(report)
