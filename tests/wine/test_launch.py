"""What Windows does otherwise: consoles, code pages, quoting, exit statuses and launchers."""

import json

import pytest

from whynan.base.shell import quoted_for_windows

pytestmark = pytest.mark.wine

# A batch file has its output read, as `py` and `uv run` have.
WRAPPER = "@python train.py\n"
ACCESS_VIOLATION = 0xC0000005


def test_output_that_is_read_reaches_the_console_whole(job):
    job.write(WRAPPER, "train.bat", prelude="")
    job.write(r'print("caf\xe9\u2588\u03bb\u2705"); print("\U0001f680")', prelude="")
    status, shown = job.on_console("whynan", "run", "--", "train.bat")
    assert status == 0 and "caf\xe9\u2588\u03bb\u2705" in shown, shown


def test_output_into_a_pipe_keeps_its_bytes(job):
    job.write(WRAPPER, "train.bat", prelude="").write(r'print("caf\xe9\n\x1a.")', prelude="")
    assert job.whynan("run", "--", "train.bat").stdout == job.unwatched().stdout == "caf\xe9\n\x1a.\n"


def test_launcher_made_by_pip_keeps_the_console(job):
    job.write("import sys; print(f'console={sys.stdout.isatty()}')", prelude="")
    status, shown = job.on_console("whynan", "run", "--", "whynan", "run", "--out", "inner", "train.py")
    assert status == 0 and "console=True" in shown, shown


def test_name_outside_the_code_page_does_not_cost_the_verdict(job):
    (job.folder / "labels").mkdir()
    (job.folder / "images").mkdir()
    (job.folder / "images/\u732b.jpg").write_text("")
    (job.folder / "labels/\u732b.txt").write_text("0 5 5 0 0\n")
    ran = job.whynan("dataset", ".")
    assert (ran.status, ran.stderr) == (86, "") and r"\u732b.txt" in ran.stdout, ran


def test_quoted_words_pass_through_cmd(job):
    words = ["a b", "R&D", "(x)|<y>^", "lr=1,2;3", "", 'say "a & b"', "C:\\my runs\\", r"\"", "it's", r"out\runs"]
    job.write("import json, sys; print(json.dumps(sys.argv[1:]))", prelude="")
    ran = job.typed(f"whynan run train.py {' '.join(map(quoted_for_windows, words))}")
    assert json.loads(ran.stdout) == words


def test_crash_status_is_passed_on(job):
    job.write(f"import os; os._exit({ACCESS_VIOLATION - (1 << 32)})", prelude="")
    # Linux would keep only its last byte.
    ran = job.execute("python", "-c", "import subprocess; print(subprocess.call(['whynan', 'run', 'train.py']))")
    assert int(ran.stdout) == ran.report["exit_status"] == ACCESS_VIOLATION


def test_dead_run_is_stopped_from_its_output(job):
    source = """
        import time
        for step in range(3000):
            print(f"step {step} loss {1 / (step + 1) if step < 20 else 'nan'}")
            time.sleep(0.02)
    """
    ran = job.write(source, prelude="").whynan("run", "--fail-fast", "--", "python", "-S", "train.py")
    assert ran.status == 86 and ran.report["stopped"] and "step 2999" not in ran.stdout, ran.stderr


def test_pythonpath_is_the_trainings_alone(job):
    (job.folder / "theirs").mkdir()
    for name in ("typer", "rich", "psutil"):
        job.write("origin = 'theirs'", f"theirs/{name}.py", prelude="")
    job.write("import typer; print(typer.origin)", prelude="")
    ran = job.whynan("run", "train.py", environment={"PYTHONPATH": "theirs"})
    assert (ran.status, ran.stdout) == (0, "theirs\n"), ran.stderr


def test_free_memory_is_what_windows_says(job):
    code = "from whynan.probe.core.base.free_space import free_memory; import psutil"
    ran = job.execute("python", "-c", f"{code}; print(free_memory() / psutil.virtual_memory().available)")
    assert float(ran.stdout) == pytest.approx(1, abs=0.2)
