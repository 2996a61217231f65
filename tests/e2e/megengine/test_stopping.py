"""What a MegEngine run keeps when it meets a NaN."""

import textwrap

import pytest
from harness import Job, environment_python, last_numbers

from e2e.megengine.test_diagnose import PRELUDE

pytestmark = pytest.mark.old


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path, lambda: [environment_python("mge")], PRELUDE)


SETUP = """
    import json
    model = M.Sequential(M.Linear(8, 16), M.BatchNorm1d(16), M.Linear(16, 3))
    optimizer, gm = Adam(model.parameters(), 1e-2), GradManager().attach(model.parameters())
    def by_hand():
        for weight in model.parameters():
            weight -= 0.01 * weight.grad
    def epoch(update=optimizer.step):
        for step in range(5):
            x, y = batch(step)
            with gm:
                gm.backward(F.nn.cross_entropy(model(x), y))
            update()
            optimizer.clear_grad()
    def show():
        slots = [slot for each in optimizer.state_dict()["state"].values() for slot in each.values()]
        print(json.dumps([float(np.sum(each)) for each in (*model.state_dict().values(), *slots)]))
"""


@pytest.mark.parametrize("update", ["optimizer.step", "by_hand"])
def test_a_dead_run_keeps_its_checkpoint_and_goes_on_from_the_rescue_file(job, update):
    source = f"""
    epoch({update})
    mge.save(model.state_dict(), "last.pkl")
    show()
    X[0, 0] = np.nan
    try:
        epoch({update})
        mge.save({{"losses": np.full(16, np.nan)}}, "history.pkl")
        mge.save({{"model": model.state_dict()}}, "last.pkl")
        print("not stopped")
    finally:
        mge.save(model, "final.pkl")
        show()
    """
    ran = job.write(SETUP + source).by_default()
    assert (ran.status, ran.finding["cause"], ran.report["stopped"]) == (86, "data", True), ran.stderr
    good, restored = ran.stdout.splitlines()
    assert restored == good and ran.report["rescue"]["updates"] == 5 and "Traceback" not in ran.stderr
    assert (job.folder / "history.pkl").exists()

    check = """
    show()
    for state in (mge.load("last.pkl"), mge.load("final.pkl").state_dict()):
        assert all(np.isfinite(each).all() for each in state.values())
    """
    pasted = textwrap.indent("\n".join(ran.report["rescue"]["load"]), "    ")
    resumed = job.write(SETUP + pasted + check).unwatched()
    assert (resumed.status, resumed.stdout.strip()) == (0, good), resumed.stderr


def test_a_script_that_restores_its_weights_is_left_alone(job):
    source = """
    import gc, multiprocessing, weakref
    epoch()
    with multiprocessing.Pool(1) as pool:
        pool.apply(mge.save, (model.state_dict(), "best.pkl"))
    X[0, 0] = np.nan
    epoch()
    model.load_state_dict(mge.load("best.pkl"))
    mge.save(model.state_dict(), "best.pkl")
    show()
    weight = weakref.ref(model[0].weight)
    del model, optimizer, gm, epoch
    gc.collect()
    print(weight() is None)
    """
    ran = job.write(SETUP + source).by_default()
    assert (ran.status, ran.finding["step"], ran.report["stopped"]) == (0, 5, False), ran.stderr
    assert ran.stdout == job.unwatched().stdout


OWN_SCALER = """
    import json
    weight, scale, losses = mge.Parameter(np.ones((8, 1), "float32")), 2.0**20, []
    gm, x = GradManager().attach([weight]), mge.tensor(X[:8])
    for step in range({steps}):
        with gm:
            loss = F.square(F.matmul(x, weight) - 1).mean().astype("float16"){penalty}
            gm.backward(loss * mge.tensor(scale, "float16"))
        if np.isfinite(weight.grad.numpy()).all():
            weight -= 0.05 * weight.grad / scale
        else:
            scale = max(scale / 2, 1)
        weight.grad = None
        losses.append(loss.item())
    print(json.dumps(losses))
"""


def test_a_hand_written_scaler_is_healthy_and_its_history_is_unscaled(job):
    ran = job.run(OWN_SCALER.format(steps=16, penalty=""), "--heal")
    assert (ran.status, ran.report["status"]) == (0, "healthy"), ran.stderr
    assert ran.report["history"]["loss"] == pytest.approx(last_numbers(ran), rel=1e-3)
    assert last_numbers(ran)[-1] < last_numbers(ran)[0]


def test_a_scaler_that_never_updates_is_dead(job):
    ran = job.write(OWN_SCALER.format(steps=160, penalty=" + F.sqrt(weight.sum() * 0)")).by_default()
    assert (ran.report["status"], ran.report["dead"], ran.report["stopped"]) == ("nonfinite", True, False), ran.stderr
    assert "enumerate([weight])" in ran.report["rescue"]["load"][-1]
