"""Installed as a user would, outside the checkout and in another environment than PyTorch's."""

import os
import shutil
import subprocess
import sys
import time
import venv
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[3]


def install(folder, source):
    venv.create(folder)
    programs = folder / ("Scripts" if os.name == "nt" else "bin")
    pip = [sys.executable, "-m", "pip", "--python", shutil.which("python", path=programs)]
    subprocess.run([*pip, "install", "-q", "--no-compile", source], check=True, capture_output=True)
    return programs


@pytest.mark.parametrize("route", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_installs_and_runs_the_demo(job, route):
    if route == "wheel":
        build = [sys.executable, "-m", "build", "--wheel", "--outdir", job.folder, CHECKOUT]
        subprocess.run(build, check=True, capture_output=True)
    source = next(job.folder.glob("*.whl")) if route == "wheel" else f"git+{CHECKOUT.as_uri()}"
    programs = install(job.folder / "own", source)

    began = time.monotonic()
    ran = job.execute(programs / "whynan", "demo")
    assert time.monotonic() - began < 60  # nothing is compiled yet, and other tests share the machine
    assert (ran.status, ran.report["status"], ran.finding["rule"]) == (0, "healed", "data.kick")
    assert ran.working_fixes

    without_torch = job.execute(programs / "whynan", "demo", environment={"PATH": str(programs)})
    assert without_torch.status == 2
    assert "pip install torch" in without_torch.stderr
