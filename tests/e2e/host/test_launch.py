"""Under whynan, a command behaves as it does without."""

import json
import os
import signal
import subprocess
import sys

import pytest
from harness import ENVIRONMENT, WHYNAN, assert_blames

posix_only = pytest.mark.skipif(os.name == "nt", reason="POSIX signals and terminals")

SURROUNDINGS = """
    import json, sys
    print(json.dumps([sys.argv, sys.path, __name__, __spec__ and __spec__.name, sys.stdin.read()]))
    sys.exit(7)
"""
HEALTHY = """
    model = mlp()
    train(model, lambda step, x, y: F.cross_entropy(model(x), y))
"""
FAULTY = """
    X[20] = math.nan
    model = mlp()
    train(model, lambda step, x, y: F.cross_entropy(model(x), y))  # guilty
"""


@pytest.mark.parametrize(
    ("ours", "plain"),
    [
        (["train.py"], ["train.py"]),
        (["-m", "train"], ["-m", "train"]),
        (["--", "python", "-u", "train.py"], ["-u", "train.py"]),
    ],
)
def test_arguments_path_input_and_status_are_the_same(job, ours, plain):
    arguments = ["--out", "x", "--help", "--", "a b", "*", "-m", "é"]
    job.write(SURROUNDINGS, prelude="")
    watched = job.whynan("run", *ours, *arguments, stdin="typed")
    unwatched = job.execute("python", *plain, *arguments, stdin="typed")
    assert watched.status == unwatched.status == 7
    assert json.loads(watched.stdout) == json.loads(unwatched.stdout)


def test_users_own_sitecustomize_still_runs(job):
    (job.folder / "site").mkdir()
    job.write("print('customised')", "site/sitecustomize.py", prelude="")
    job.write("import sitecustomize; print(sitecustomize.__file__)", prelude="")
    ran = job.whynan("run", "train.py", environment={"PYTHONPATH": str(job.folder / "site")})
    assert ran.stdout.splitlines()[-2:] == ["customised", str(job.folder / "site" / "sitecustomize.py")]


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        (["python", "-c", "pass"], "imported none of PyTorch"),
        (["python", "-c", "import torch"], "never computed a gradient"),
        (["python", "-I", "-c", "pass"], "-I"),
    ],
)
def test_run_without_a_step_is_unwatched_and_says_why(job, command, reason):
    ran = job.whynan("run", "--", *command)
    assert (ran.status, ran.report["status"], ran.report["finding"]) == (0, "unwatched", None)
    assert len(ran.own_lines) == 1
    assert reason in ran.own_lines[0]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["missing.py"], "There is no script missing.py."),
        (["--", "python", "missing.py"], "There is no script missing.py."),
        (["--", "no-such-program"], "There is no command no-such-program."),
        (["--out", "train.py/out", "train.py"], "Cannot write to train.py"),
        (["--budget", "-1", "train.py"], "--budget"),
        (["--no-sotp", "train.py"], "No such option: --no-sotp"),
        (["-m"], "-m needs"),
    ],
)
def test_bad_usage_gets_one_line_and_runs_nothing(job, words, message):
    ran = job.write("print('ran')", prelude="").whynan("run", *words)
    assert (ran.status, ran.stdout, len(ran.stderr.splitlines())) == (2, "", 1)
    assert message in ran.stderr


@posix_only
@pytest.mark.parametrize("number", ["SIGINT", "SIGTERM"])
@pytest.mark.parametrize("send", ["kill", "killpg"])
def test_signal_arrives_exactly_once(job, number, send):
    job.write(
        f"""
        import signal, sys, time
        count = []
        signal.signal(signal.{number}, lambda *_: count.append(1))
        print("ready", flush=True)
        while not count:
            time.sleep(0.01)
        time.sleep(0.7)
        sys.exit(40 + len(count))
        """,
        prelude="",
    )
    with job.start("run", "train.py", stdout=subprocess.PIPE, start_new_session=True) as whynan:
        whynan.stdout.readline()
        getattr(os, send)(whynan.pid, getattr(signal, number))
        assert whynan.wait(20) == 41


@posix_only
def test_death_by_signal_is_passed_on_and_claims_only_the_steps_written_down(job):
    job.write(HEALTHY + "    print('ready', flush=True); sys.stdin.read()")
    with job.start("run", "train.py", stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as whynan:
        while whynan.stdout.readline() != "ready\n":
            pass
        whynan.terminate()
        assert whynan.wait(20) == -signal.SIGTERM
        assert "in the first" in whynan.stderr.read()
    assert job.report()["complete"] is False


@posix_only
def test_script_keeps_the_terminal(job):
    job.write("import sys; print([stream.isatty() for stream in (sys.stdin, sys.stdout, sys.stderr)])", prelude="")
    ours, theirs = os.openpty()
    subprocess.run(
        [*WHYNAN, "run", "train.py"], cwd=job.folder, env=ENVIRONMENT, stdin=theirs, stdout=theirs, stderr=theirs
    )
    assert b"[True, True, True]" in os.read(ours, 4096)


@posix_only
def test_child_is_followed_and_the_shell_around_it_goes_on(job):
    (job.folder / "elsewhere").mkdir()
    ran = job.write(FAULTY).whynan("run", "--", "sh", "-c", "cd elsewhere; python ../train.py; touch ../late")
    assert_blames(ran, "data", step=2)
    assert (job.folder / "late").exists()


@pytest.mark.parametrize("method", ["spawn", pytest.param("fork", marks=posix_only)])
def test_multiprocessing_child_is_watched_and_loader_workers_are_left_alone(cold_job, method):
    ran = cold_job.run(f"""
        class Modes(torch.utils.data.Dataset):
            def __len__(self):
                return 1
            def __getitem__(self, index):
                return torch._C._len_torch_function_stack()
        def work():
            model = mlp()
            train(model, lambda step, x, y: F.cross_entropy(model(x), y))
        if __name__ == "__main__":
            context = torch.multiprocessing.get_context("{method}")
            child = context.Process(target=work)
            child.start()
            child.join()
            print(int(*torch.utils.data.DataLoader(Modes(), num_workers=1, multiprocessing_context=context)))
    """)
    assert (ran.report["status"], ran.report["steps_watched"], ran.stdout.split()[-1]) == ("healthy", 12, "0")


def test_stopping_keeps_what_the_script_had_written(job):
    ran = job.run('    log = open("log.txt", "w"); log.write("kept")' + FAULTY)
    assert (ran.status, (job.folder / "log.txt").read_text()) == (86, "kept")


def test_no_budget_still_stops_the_run_and_admits_to_not_knowing(job):
    ran = job.run(FAULTY, "--budget", "0")
    assert (ran.status, ran.finding["cause"], set(ran.outcomes.values())) == (86, "unknown", {"not_run"})


def test_users_text_stays_text(job):
    ran = job.run(FAULTY.replace("# guilty", "# [red]\x1b[2J[/x] :smile:"))
    assert "\x1b" not in ran.stderr
    assert r"[red]\x1b[2J[/x] :smile:" in ran.stderr


def test_runs_that_share_a_folder_keep_their_own_reports(job):
    for status in (3, 4):
        job.whynan("run", "--", sys.executable, "-c", f"exit({status})")
    reports = [json.loads(path.read_text()) for path in job.folder.glob("whynan-out/runs/*/report.json")]
    assert sorted(report["exit_status"] for report in reports) == [3, 4]
    assert job.report()["exit_status"] == 4
