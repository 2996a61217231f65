"""Commands that the probe cannot enter are watched through their output."""

import os
import shutil
import subprocess
import sys
import time

import darknet_job
import pytest
from harness import ENVIRONMENT, WHYNAN, environment_python

needs_darknet = pytest.mark.skipif(not shutil.which("darknet"), reason="install Debian's darknet")
posix_only = pytest.mark.skipif(os.name == "nt", reason="needs a POSIX shell")

PRINTS_LOSSES = """
import sys, time
for step in range(200):
    sys.stdout.write("step %d loss %s\\n" % (step, 2.0 - step / 100.0 if step < 20 else "nan"))
    time.sleep(0.05 * (step > 30))
open("finished", "w")
"""


@needs_darknet
def test_diverging_darknet_is_stopped(job):
    ran = job.whynan("run", "--fail-fast", "--", *darknet_job.prepare(job.folder, rate=1, iterations=5000))
    assert (ran.status, ran.finding["cause"], ran.report["stopped"]) == (86, "divergence", True)
    assert ran.finding["step"] < 10
    assert not (job.folder / "backup" / "net_final.weights").exists()


@needs_darknet
def test_healthy_darknet_is_left_alone(job):
    ran = job.whynan("run", "--", *darknet_job.prepare(job.folder, rate=0.001))
    assert (ran.report["status"], ran.report["steps_watched"], len(ran.own_lines)) == ("healthy", 80, 1)
    assert ran.status == ran.report["exit_status"]  # Debian's build crashes on its way out
    assert (job.folder / "backup" / "net_final.weights").exists()


@pytest.mark.parametrize("python", ["isolated", pytest.param("old", marks=pytest.mark.old)])
def test_python_that_keeps_the_probe_out(job, python):
    command = [sys.executable, "-Iu"] if python == "isolated" else [environment_python("3.7")]
    ran = job.write(PRINTS_LOSSES, prelude="").whynan("run", "--fail-fast", "--", *command, "train.py")
    assert (ran.status, ran.finding["step"], ran.finding["confidence"]) == (86, 20, "possible")
    assert not (job.folder / "finished").exists()
    assert "Traceback" not in ran.stderr


def test_no_stop_lets_it_finish(job):
    source = PRINTS_LOSSES.replace("0.05", "0")
    ran = job.write(source, prelude="").whynan("run", "--no-stop", "--", sys.executable, "-I", "train.py")
    assert (ran.status, ran.report["stopped"], ran.stdout.count("step")) == (86, False, 200)


@posix_only
def test_streams_and_status_pass_through_even_to_a_slow_reader(job):
    script = "head -c 100000 /dev/zero; echo complaint >&2; cat; exit 5"
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with job.start("run", "--", "sh", "-c", script, **pipes) as whynan:
        whynan.stdin.write("typed")
        whynan.stdin.close()
        time.sleep(2.5)
        assert whynan.stdout.read() == "\0" * 100_000 + "typed"
        complaint, closing = whynan.stderr.read().splitlines()
    assert (whynan.returncode, complaint, job.report()["status"]) == (5, "complaint", "unwatched")
    assert "showed no loss" in closing


@posix_only
def test_terminal_stays_a_terminal_of_the_same_size(job):
    import termios

    ours, theirs = os.openpty()
    termios.tcsetwinsize(theirs, (31, 97))
    command = [*WHYNAN, "run", "--", "sh", "-c", "test -t 1 && stty size <&1"]
    subprocess.run(command, cwd=job.folder, env=ENVIRONMENT, stdin=theirs, stdout=theirs, stderr=theirs)
    assert os.read(ours, 4096).startswith(b"31 97\r\n")


@pytest.mark.parametrize(("bad_step", "status"), [(99, "unwatched"), (20, "nonfinite")])
def test_a_framework_whose_hooks_have_moved_falls_back_to_the_log(cold_job, bad_step, status):
    (cold_job.folder / "torch").mkdir()
    cold_job.write("__version__ = '9.0.0'", "torch/__init__.py", prelude="")
    source = f"""
        import torch
        for step in range(40):
            print("step", step, "loss", 1.5 if step < {bad_step} else "nan")
    """
    ran = cold_job.write(source, prelude="").watched()
    assert (ran.status, ran.report["status"]) == (86 * (status == "nonfinite"), status)
    assert ran.stderr.count("the probe failed and has switched itself off") == 1 and "Traceback" not in ran.stderr
    assert (ran.report["finding"] or {"step": 99})["step"] == bad_step
