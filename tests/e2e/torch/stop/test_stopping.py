"""What becomes of a PyTorch run after its finding, under the default flags."""

import json
import os
import stat
from pathlib import Path

import pytest
import ranks_job

SCRIPTS = Path(__file__).with_name("scripts")

DYING = """
    import os, pickle
    model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Linear(16, 3))
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    def save():
        {save}
    def run(first, last):
        for step in range(first, last):
            x, y = batch(step)
            if step == 13:
                torch.save([model.state_dict(), optimizer.state_dict()], "truth.pt")
                x = x * math.nan
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
            if step % 10 == 0:
                save()
"""
IS_FINITE = "print(all(each.isfinite().all() for each in {}.values()))"


def python(job, source):
    return job.write(source, "check.py").execute(*job.python, "check.py")


def test_dead_run_is_stopped_at_its_save_and_given_back(job):
    script = DYING.format(save='torch.save(model.state_dict(), "last.pt")')
    ran = job.write(f"{script}\n    try:\n        run(0, 100)\n    finally:\n        save()\n").by_default()
    assert (ran.status, ran.report["stopped"], ran.report["steps_watched"]) == (86, True, 21), ran.stderr
    assert "Traceback" not in ran.stderr and ran.report["rescue"]["updates"] == 13
    assert stat.S_IMODE((job.folder / "whynan-out" / ran.report["rescue"]["path"]).stat().st_mode) == 0o600
    pasted = ran.stderr.partition("To resume from the rescue file:\n")[2]
    checks = """
    weights, state = torch.load("truth.pt")
    torch.testing.assert_close(torch.load("last.pt")["0.weight"], weights["0.weight"], rtol=0, atol=0)
    for name in ("0.weight", "1.running_var"):
        assert torch.equal(model.state_dict()[name], weights[name])
    torch.testing.assert_close(optimizer.state_dict()["state"], state["state"], rtol=0, atol=0)
    run(14, 20)
    """
    checked = python(job, script + pasted + checks + IS_FINITE.format("model.state_dict()"))
    assert checked.stdout == "True\n", checked.stderr


@pytest.mark.parametrize(
    ("save", "load"),
    [
        ('torch.save(model.state_dict(), open("last", "wb"))', 'torch.load("last")'),
        ('pickle.dump(model.state_dict(), open("model.pkl", "wb"))', 'pickle.load(open("model.pkl", "rb"))'),
        (
            'from safetensors.torch import save_file; save_file(model.state_dict(), "last")',
            '__import__("safetensors.torch").torch.load_file("last")',
        ),
    ],
    ids=["an open file", "pickle", "safetensors"],
)
def test_good_checkpoint_survives_any_saver(job, save, load):
    ran = job.write(DYING.format(save=save) + "    run(0, 100)").by_default()
    assert (ran.status, ran.report["stopped"]) == (86, True), ran.stderr
    assert python(job, f"import pickle\n{IS_FINITE.format(load)}").stdout == "True\n"


def test_folder_of_a_stopped_save_does_not_hide_the_good_one(job):
    save = 'os.mkdir(to := f"checkpoint-{len(os.listdir())}"); torch.save(model.state_dict(), f"{to}/weights")'
    ran = job.write(DYING.format(save=save) + "    run(0, 100)").by_default()
    assert ran.report["stopped"] and "The unfinished checkpoint was moved" in ran.stderr
    assert [os.listdir(folder) for folder in job.folder.glob("checkpoint-*")] == [["weights"]] * 2


def test_recovery_to_ruined_weights_does_not_replace_the_rescue_file(job):
    ending = """
    run(0, 15)
    model.load_state_dict({name: each.nan_to_num() for name, each in model.state_dict().items()})
    optimizer.state.clear()
    run(11, 15)
    """
    ran = job.write(DYING.format(save="pass") + ending).by_default()
    assert (ran.status, ran.report["rescue"]["updates"]) == (86, 13), ran.stderr


def test_script_that_reloads_its_checkpoint_finishes_as_unwatched(job):
    script = DYING.format(save='torch.save([model.state_dict(), optimizer.state_dict()], "last.pt")')
    ending = """
    run(0, 16)
    torch.save({"loss": torch.tensor(math.nan)}, "truth.pt")
    for part, state in zip((model, optimizer), torch.load("last.pt")):
        part.load_state_dict(state)
    run(16, 32)
    print(model(X).sum().item())
    """
    ran = job.write(script + ending).by_default()
    assert (ran.status, ran.report["status"], ran.report["stopped"]) == (0, "nonfinite", False), ran.stderr
    assert ran.stdout == job.unwatched().stdout and "nan" not in ran.stdout


@pytest.mark.parametrize(("rates", "status"), [("0.1, 1e30, 0.1", 0), ("0.1, 1e30", 86)])
def test_sweep_runs_to_its_end(job, rates, status):
    ran = job.write(f"""
        for trial, rate in enumerate([{rates}]):
            model = mlp()
            train(model, lambda step, x, y: model(x).square().mean(), 8, torch.optim.SGD(model.parameters(), rate))
            torch.save(model.state_dict(), f"{{trial}}-{{random.random()}}.pt")
        print("done")
    """).by_default()
    assert (ran.status, ran.report["stopped"], ran.stdout[-5:]) == (status, False, "done\n"), ran.stderr


def test_fault_that_kills_the_run_replaces_one_that_it_survived(job):
    ran = job.write(SCRIPTS / "fault_kills_run_replaces_one.py").by_default()
    assert (ran.status, ran.finding["cause"], ran.report["rescue"]["updates"]) == (86, "math", 7), ran.stderr
    assert ran.finding["source"].endswith("# guilty") and "Earlier, the script survived" in ran.stderr
    assert ran.report["bad_step_count"] > 250 and len(ran.own_lines) < 40


def test_run_that_stays_dead_is_stopped_after_two_minutes(job):
    ran = job.write(SCRIPTS / "run_stays_dead_stopped_after.py").by_default()
    assert (ran.status, ran.stdout[-5:]) == (86, "True\n"), ran.stderr
    assert 103 <= ran.report["steps_watched"] <= 127 and "had not been finite" in ran.stderr


def test_weights_spoiled_with_no_warning_come_back_from_a_snapshot(job):
    ran = job.write(SCRIPTS / "weights_spoiled_with_no_warning.py").by_default()
    assert ran.report["stopped"] and ran.report["rescue"]["updates"] <= 5, ran.stderr
    rescued = f"torch.load('whynan-out/{ran.report['rescue']['path']}', weights_only=True)['models'][0]"
    assert python(job, IS_FINITE.format(rescued)).stdout == "True\n"


def test_state_too_large_for_memory_goes_straight_to_the_file(job):
    script = DYING.format(save='torch.save(model.state_dict(), "last.pt")')
    ending = f"""
    os.environ["LOCAL_WORLD_SIZE"] = str(10**12)  # this process's share of the memory
    try:
        run(0, 100)
    finally:
        {IS_FINITE.format("model.state_dict()")}
    """
    ran = job.write(script + ending).by_default()
    assert (ran.stdout, ran.report["rescue"]["updates"]) == ("True\n", 13), ran.stderr


def test_full_disk_gets_no_rescue_file_and_the_weights_still_come_back(job):
    script = DYING.format(save='torch.save(model.state_dict(), "last.pt")')
    ending = f"""
    import shutil, types
    shutil.disk_usage = lambda folder: types.SimpleNamespace(free=1000)
    try:
        run(0, 100)
    finally:
        {IS_FINITE.format("model.state_dict()")}
    """
    ran = job.write(script + ending).by_default()
    assert (ran.stdout, ran.report["rescue"]) == ("True\n", None)
    assert "the disk has too little room" in ran.stderr


def test_fail_fast_lets_writers_and_threads_finish(job):
    ran = job.run(SCRIPTS / "fail_fast_lets_writers.py")
    assert (ran.status, ran.stdout.count("\n"), (job.folder / "slow").exists()) == (86, 3, True)
    assert python(job, "import gzip; print(gzip.open('log.gz', 'rt').read())").stdout == "begun\n"


def test_stop_inside_a_pool_does_not_hang_it(job):
    ran = job.run(SCRIPTS / "stop_inside_pool_does.py")
    assert (ran.status, ran.stdout.splitlines()[-1]) == (86, "[False, False]"), ran.stderr


def test_stopped_rank_waits_for_one_that_is_still_saving(job):
    work = """
        import time
        model = DDP(mlp())
        def loss_of(step, x, y):
            return F.cross_entropy(model(x * (math.nan if (rank, step) == (1, 3) else 1)), y)
        try:
            loop(rank, model, loss_of)
        finally:
            time.sleep(3 * (rank == 0))
            open(f"saved-{rank}", "w").close()
    """
    job.write(ranks_job.source_of(work, ranks_job.LAUNCHED))
    launcher = ["torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={ranks_job.free_port()}"]
    ran = job.whynan("run", "--fail-fast", "--", *launcher, "train.py", environment=ranks_job.LOOPBACK)
    assert (ran.status, ran.finding["rank"]) == (86, 1), ran.stderr
    assert sorted(path.name for path in job.folder.glob("saved-*")) == ["saved-0", "saved-1"]


def test_dead_job_is_stopped_where_rank_0_saves(job):
    work = """
        model = DDP(mlp())
        def loss_of(step, x, y):
            if rank == 0 and step % 4 == 1:
                torch.save(model.module.state_dict(), "last.pt")
            return F.cross_entropy(model(x * (math.nan if (rank, step) == (1, 3) else 1)), y)
        try:
            loop(rank, model, loss_of, 50)
        finally:
            open(f"{rank}-{all(weight.isfinite().all() for weight in model.parameters())}", "w").close()
    """
    ran = job.write(ranks_job.forked(work, size=2)).by_default(environment=ranks_job.LOOPBACK)
    assert (ran.status, ran.finding["rank"], ran.report["rescue"]["updates"]) == (86, 1, 3), ran.stderr
    assert {"0-True", "1-True"} <= set(os.listdir(job.folder)) and "Traceback" not in ran.stderr
    assert len(list(job.folder.glob("whynan-out/runs/*/rescue*"))) == 1


def test_signal_waits_for_the_replay_and_its_handler_may_raise(job):
    ran = job.write(SCRIPTS / "signal_waits_for_replay.py").by_default()
    assert (ran.status, ran.stdout, ran.finding["op"]) == (0, "torch.float32\n", "sqrt"), ran.stderr


def test_diagnosis_leaves_no_trace_in_hooks_logs_or_the_data_set(job):
    ran = job.write(SCRIPTS / "diagnosis_leaves_no_trace.py").by_default()
    assert (ran.status, ran.finding["cause"]) == (0, "data") and ran.finding["source"].endswith("# guilty")
    assert ran.stdout == job.unwatched().stdout


def test_under_heal_a_script_may_skip_one_batch_and_have_another_healed(job):
    ran = job.write(SCRIPTS / "under_heal_script_may_skip.py").by_default("--heal")
    assert (ran.status, ran.report["status"], ran.report["heal"]["actions"][0]["steps"]) == (0, "healed", [9])


def test_patches_pickle_as_the_originals_do(job):
    job.write(SCRIPTS / "patches_pickle_as_originals_do.py").by_default()
    received = python(
        job,
        """
        import pickle
        square, optimizer, model, _ = pickle.load(open("sent", "rb"))
        save = pickle.load(open("named", "rb"))[0]
        print(square(torch.tensor(3.0)), optimizer.step(), model(X).shape[1], save is torch.save)
        """,
    )
    assert received.stdout == "tensor(9.) stepped 3 True\n", received.stderr


def test_transformer_exports_strictly(cold_job):
    ran = cold_job.write("""
        model, x = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), torch.randn(2, 3, 8)
        model(x).square().mean().backward()
        torch.compile(model, backend="eager", fullgraph=True)(x)
        torch.export.export(model.eval(), (x,), strict=True)
    """).by_default()
    assert (ran.status, ran.report["status"]) == (0, "healthy"), ran.stderr


def test_shell_and_sibling_are_never_signalled(job):
    job.write("train(model := mlp(), lambda step, x, y: model(x * math.nan).sum())")
    command = f"(sleep 3; touch sibling) & {' '.join(job.python)} train.py; wait; touch shell"
    ran = job.whynan("run", "--fail-fast", "--", "sh", "-c", command)
    assert ran.status == 86 and {"sibling", "shell"} <= set(os.listdir(job.folder))
    assert json.loads((job.folder / "whynan-out/report.json").read_text())["exit_status"] == 0
