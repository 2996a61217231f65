"""One burn test: start an engine, follow it, and judge what it found, however it ended."""

import importlib.util
import signal
import sys
from collections.abc import Callable
from datetime import datetime, timezone

from whynan import __version__
from whynan.base.errors import UsageError
from whynan.base.schema import REPORT_FORMAT, Json
from whynan.burn.cards import CardWatch, faults_of
from whynan.launch import jobs
from whynan.launch.command import python_with
from whynan.probe.core.burn.verdict import judge, label_of

# As the command does, it keeps a training's PYTHONPATH away from its imports.
_OPENCL_WORKER = (
    "import runpy, whynan.base.isolation as own; own.isolate(); "
    "runpy.run_module('whynan.burn.opencl', run_name='__main__')"
)
_INSTALL_OPENCL = "pip install 'whynan[opencl]'"
# A process that ends by one of these was stopped from outside, as by the kernel when the host runs out of memory.
_STOPPED = {-getattr(signal, name) for name in ("SIGKILL", "SIGTERM", "SIGHUP") if hasattr(signal, name)}


def choose_engine(engine: str | None, python: str | None, imports: list[str]) -> tuple[str, list[str]]:
    """Its name, and the command that starts it."""
    if engine is None and not (python or imports):
        python = python_with("torch")
        engine = "torch" if python else "opencl"
        if not python and not importlib.util.find_spec("pyopencl"):
            raise UsageError(
                f"This needs PyTorch (name an interpreter that has it with --python) or OpenCL ({_INSTALL_OPENCL})."
            )
    if engine != "opencl":
        return "torch", jobs.worker_with("torch", python)
    if python or imports:
        raise UsageError("--python and --import are for --engine torch.")
    if not importlib.util.find_spec("pyopencl"):
        raise UsageError(f"The OpenCL engine needs pyopencl: {_INSTALL_OPENCL}")
    return "opencl", [sys.executable, "-c", _OPENCL_WORKER]


def burn(engine: str, worker: list[str], request: Json, show_progress: Callable[[Json, list[Json]], None]) -> Json:
    started, watch = datetime.now(timezone.utc), CardWatch()
    state: Json = {}

    def on_progress(progress: Json) -> None:
        state.update(progress)
        watch.read_if_due()
        show_progress(state, watch.cards_of(state["environment"]["devices"]))

    cut_short, crashed, interrupted = None, False, False
    # A scheduler's time limit gets a report too.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        state.update(jobs.follow(worker, "burn", request, on_progress))
    except KeyboardInterrupt:
        if not state:
            raise
        cut_short, interrupted = f"The test was interrupted{_during(state)}.", True
    except jobs.JobDied as death:
        if not state:
            raise
        cut_short = f"The test's process ended with status {death.status}{_during(state)}."
        crashed = death.status not in _STOPPED
    finally:
        signal.signal(signal.SIGTERM, previous)
    watch.read()
    cards = watch.cards_of(state["environment"]["devices"])
    return {
        "format": REPORT_FORMAT,
        **judge(state, cut_short, crashed, faults_of(cards)),
        "interrupted": interrupted,
        "engine": engine,
        "whynan": __version__,
        "started": started.isoformat(timespec="seconds"),
        "seconds": state["seconds"],
        "environment": state["environment"],
        "cards": cards,
    }


def _during(state: Json) -> str:
    return f" during {label_of(state['checks'][state['current']])}"
