"""Run real scripts under the real command."""

import json
import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pytest

SUPPORT = Path(__file__).parent
TESTS = SUPPORT.parent
INHERITED_PATH = [os.path.abspath(part) for part in os.environ.get("PYTHONPATH", "").split(os.pathsep) if part]
WHYNAN = [sys.executable, "-m", "whynan"]
ENVIRONMENT = {
    **{name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"},
    "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
    "OMP_NUM_THREADS": "1",
    "DS_ACCELERATOR": "cpu",  # else DeepSpeed prints the time, wherever Accelerate imports it
    "PYTHONPATH": os.pathsep.join(
        [str(SUPPORT), *INHERITED_PATH]
    ),  # scripts import the stand-in device and the toy tasks
}

PRELUDE = (SUPPORT / "toy_torch.py").read_text() + "\n\n"


@dataclass
class Ran:
    status: int
    stdout: str
    stderr: str
    report: dict | None

    @property
    def finding(self):
        assert self.report["probe_failure"] is None, self.report["probe_failure"]["traceback"]
        assert self.report["finding"], self.stderr
        return self.report["finding"]

    @property
    def outcomes(self):
        return {experiment["name"]: experiment["outcome"] for experiment in self.finding["experiments"]}

    @property
    def working_fixes(self):
        """Those that are verified, and repairs of the data that cured the bad step."""
        fixes = self.finding["fixes"]
        cured = (fix for fix in fixes if fix["verified"] or "the rest of the data" in (fix["detail"] or ""))
        return [f"{fix['summary']} {fix['code']}" for fix in cured]

    @property
    def own_lines(self):
        return [line for line in self.stderr.splitlines() if line.startswith("whynan:")]


class Job:
    # Returns the command that stands for `whynan`, without the cost of importing its libraries.
    warm_host = None

    def __init__(self, folder, warm_python=None, prelude=PRELUDE):
        """`warm_python` returns the command that runs a script without the cost of importing its framework."""
        self.folder = folder
        self._prelude = prelude
        self._warm_python = warm_python

    @property
    def python(self):
        # What the compiler makes of the probe depends on which of them was loaded first.
        compiles = self._prelude is PRELUDE and "compile" in (self.folder / "train.py").read_text(encoding="utf-8")
        return [sys.executable] if self._warm_python is None or compiles else self._warm_python()

    def write(self, source, name="train.py", prelude=None):
        """`source` is a script's file, or text that goes after the prelude."""
        if isinstance(source, Path):
            source, prelude = source.read_text(encoding="utf-8"), ""
        prelude = self._prelude if prelude is None else prelude
        (self.folder / name).write_text(prelude + textwrap.dedent(source), encoding="utf-8")
        return self

    def execute(self, *command, stdin="", environment=None):
        done = subprocess.run(
            list(map(str, command)),
            cwd=self.folder,
            env={**ENVIRONMENT, **(environment or {})},
            input=stdin,
            capture_output=True,
            text=True,
            timeout=280,
        )
        return Ran(done.returncode, done.stdout, done.stderr, self.report())

    def report(self, out="whynan-out"):
        path = self.folder / out / "report.json"
        return json.loads(path.read_text()) if path.is_file() else None

    def whynan(self, *words, **options):
        return self.execute(*(self.warm_host() if self.warm_host else WHYNAN), *words, **options)

    def run(self, source, *flags, **options):
        return self.write(source).watched(*flags, **options)

    def watched(self, *flags, **options):
        """Most tests are about the finding, so the run ends there unless a flag says otherwise."""
        flags = flags if {"--no-stop", "--fail-fast"} & set(flags) else ("--fail-fast", *flags)
        return self.by_default(*flags, **options)

    def by_default(self, *flags, **options):
        return self.whynan("run", *flags, "--", *self.python, "train.py", **options)

    def unwatched(self, *arguments, **options):
        return self.execute(*self.python, "train.py", *arguments, **options)

    def start(self, *words, **options):
        return subprocess.Popen([*WHYNAN, *words], cwd=self.folder, env=ENVIRONMENT, text=True, **options)


def slow(*values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def assert_blames(ran, cause, op=None, fix=True, **fields):
    """The guilty line of a test script ends in `# guilty`."""
    finding = ran.finding
    assert (ran.status, ran.report["status"], finding["cause"]) == (86, "nonfinite", cause), ran.stderr
    assert finding["source"].endswith("# guilty"), ran.stderr
    assert op is None or finding["op"] == op, ran.stderr
    assert {name: finding[name] for name in fields} == fields, ran.stderr
    assert not fix or ran.working_fixes, (ran.stderr, finding["fixes"])


def assert_untouched(job, source, steps=None):
    ran = job.write(source).by_default()
    assert (ran.status, ran.report["status"]) == (0, "healthy"), (ran.stderr, ran.report["probe_failure"])
    assert ran.stdout and ran.stdout == job.unwatched().stdout
    assert len(ran.own_lines) == 1
    assert steps is None or ran.report["steps_watched"] == steps
    return ran


def machine(fault="pass", **options):
    """The source of a module that installs the stand-in device. `calls` counts the kernels of the same name so far."""
    return f"""\
import collections, math, os
import torch, standin
counts = collections.Counter()
def fault(name, inputs, outputs):
    counts[name] += 1
    calls = counts[name]
{textwrap.indent(textwrap.dedent(fault), "    ")}
hidden = os.environ.get("CUDA_VISIBLE_DEVICES") == "-1"
device = torch.device("cpu") if hidden else standin.install(fault, **{options!r})
"""


DEVICE_TRAINING = """
    from machine import device
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.norm, self.head = nn.Linear(8, 24), nn.LayerNorm(24), nn.Linear(24, 3)
        def forward(self, x):
            h = self.embed(x)
            h = self.norm(h)
            h = F.gelu(h)
            return self.head(h)
    model = Net().to(device)
    def loss_of(step, x, y):
        return F.cross_entropy(model(x.to(device)), y.to(device))
    train(model, loss_of, 40, torch.optim.SGD(model.parameters(), 0.2))
"""


def on_faulty_device(job, fault, guilty="", source=DEVICE_TRAINING):
    job.write(machine(fault), "machine.py", prelude="")
    return job.write(source.replace(guilty, f"{guilty}  # guilty") if guilty else source)


def environment_folder(name):
    """An environment that the Makefile sets up."""
    folder = TESTS.parent / f".venv-{name}"
    if not (folder / ".ready").exists():
        pytest.skip(f"run `make {folder.name}/.ready` first")
    return folder


def environment_python(name):
    """An interpreter with a framework and no whynan."""
    return str(environment_folder(name) / "bin" / "python")


def assert_healed(ran, *actions):
    assert (ran.status, ran.report["status"]) == (0, "healed"), (ran.stderr, ran.report["probe_failure"])
    assert [action["action"] for action in ran.report["heal"]["actions"]] == list(actions), ran.stderr
    assert sum(line.startswith("whynan: healed step") for line in ran.own_lines) == len(actions)
    return ran.report["heal"]


def last_numbers(ran):
    return json.loads(ran.stdout.splitlines()[-1])
