import json
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from harness import SUPPORT, Job, assert_blames, assert_healed, assert_untouched, environment_python, last_numbers

SCRIPTS = Path(__file__).with_name("scripts")

PRELUDE = (SUPPORT / "toy_jax.py").read_text() + "\n\n"
DISTANCE = """
    X[44] = X[45]
    def distance(p, x):
        return jnp.sqrt(jnp.sum((mlp(p, x[::2]) - mlp(p, x[1::2])) ** 2, 1))  # guilty
"""


@pytest.fixture
def job(tmp_path, warm_python):
    python = environment_python("jax")
    return Job(tmp_path, lambda: warm_python(python, ("jax",)) if warm_python else [python], PRELUDE)


def test_an_index_out_of_range_is_the_samples(job):
    ran = job.run("""
        Y = np.zeros(128, "int32")
        Y[43] = 8
        train(lambda p, x, y: jnp.mean((mlp(p, x) - jnp.take(p["w2"], y, axis=0)) ** 2))  # guilty
    """)
    assert_blames(ran, "data", "gather", step=5, samples=[3])
    assert "out of range" in ran.finding["summary"]


def test_a_nan_in_the_code_is_not_state(job):
    ran = job.run(SCRIPTS / "nan_in_code_not_state.py")
    assert_blames(ran, "unknown", fix=False, step=5)


def test_healthy_run_with_masks_evaluation_and_initialisation(job):
    source = SCRIPTS / "healthy_run_with_masks_evaluation.py"
    assert assert_untouched(job, source, steps=12).stdout.count("traced") == 1


@pytest.mark.parametrize(
    "loss",
    [
        "distance(p, x).mean()",
        "jax.checkpoint(distance)(p, x).mean()",
        "jax.lax.scan(lambda total, rows: (total + distance(p, rows).sum(), 0), 0.0, x.reshape(2, 4, 8))[0]",
        "jax.lax.cond(x.sum() < 99, lambda: distance(p, x).mean(), lambda: 0.0)",
    ],
    ids=["plain", "checkpoint", "scan", "cond"],
)
def test_derivative_at_its_pole(job, loss):
    ran = job.run(DISTANCE + f"    train(lambda p, x, y: {loss})")
    assert_blames(ran, "math", "sqrt", phase="backward", step=5)


@pytest.mark.slow
def test_custom_derivative_and_the_capsule(job):
    source = SCRIPTS / "custom_derivative_and_capsule.py"
    ran = job.run(source)
    assert_blames(ran, "math", "log", fix=False, phase="backward")
    python, capsule = environment_python("jax"), ran.finding["capsule"]
    replayed = job.whynan("replay", capsule["path"], "--python", python, "--json")
    assert (replayed.status, json.loads(replayed.stdout)["here"]["step"]["device"]["sound"]) == (86, False)
    assert "of 8 not finite" in job.execute(python, capsule["script"]).stdout


def test_precision(job):
    source = SCRIPTS / "precision.py"
    assert_blames(job.run(source), "precision", "exp")


def test_divergence(job):
    ran = job.run("train(lambda p, x, y: jnp.mean((x @ p['w2'] * 9 - y) ** 2), optax.sgd(0.05), 99)")
    assert (ran.finding["cause"], "apply_updates" in ran.finding["source"]) == ("divergence", True)
    assert "Divide the learning rate" in ran.working_fixes[0]


def test_nan_only_when_compiled_is_backend(job):
    source = SCRIPTS / "nan_only_when_compiled_backend.py"
    ran = job.run(source)
    assert_blames(ran, "backend", "div", step=2)
    assert "algsimp" in ran.working_fixes[0]


@pytest.mark.slow
def test_gradients_that_are_applied_outside_and_a_checkpoint_that_survives(job):
    source = """
    gradient = jax.jit(jax.value_and_grad(lambda p, x: distance(p, x).mean()))
    for x, y in batches():
        params = jax.tree.map(lambda p, g: p - 0.01 * g, params, gradient(params, x)[1])
    """
    assert_blames(job.run(DISTANCE + source), "math", "sqrt", step=5, weights_hit=True)
    source = """
    gradient = jax.grad(lambda p, x: distance(p, x).mean())
    step = jax.jit(lambda p, x: jax.tree.map(lambda p, g: p - 0.01 * g, p, gradient(p, x)))
    for x, y in batches():
        params = step(params, x)
        np.save("checkpoint.npy", params["w1"])
    """
    assert_blames(job.run(DISTANCE + source), "math", "sqrt", step=5)
    assert np.isfinite(np.load(job.folder / "checkpoint.npy")).all()


PARALLEL = """
    X[22] = 1
    def step(p, x, y):
        def loss_of(p):
            return mse(p, (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True), y)  # guilty
        loss, gradients = jax.lax.pmean(jax.value_and_grad(loss_of)(p), "d")
        return jax.tree.map(lambda p, g: p - 0.01 * g, p, gradients), loss
"""


@pytest.mark.parametrize(
    "loop",
    [
        """
    mesh, P = jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Auto,)), jax.sharding.PartitionSpec
    step = jax.jit(jax.shard_map(step, mesh=mesh, in_specs=(P(), P("d"), P("d")), out_specs=P()))
    for x, y in batches():
        params, loss = step(params, x, y)
        """,
        """
    step, params = jax.pmap(step, "d"), jax.tree.map(lambda p: jnp.stack([p, p]), params)
    for x, y in batches():
        params, loss = step(params, x.reshape(2, 4, 8), y.reshape(2, 4, 1))
        """,
    ],
    ids=["shard_map", "pmap"],
)
@pytest.mark.slow
def test_the_device_is_named(job, loop):
    assert_blames(job.run(PARALLEL + loop), "data", "div", step=2, replica=1, device="cpu:1")


LIBRARIES = {
    "flax": SCRIPTS / "libraries_flax.py",
    "equinox": SCRIPTS / "libraries_equinox.py",
    "keras": """
        os.environ["KERAS_BACKEND"] = "jax"
        import keras
        def logarithm(x):
            return jnp.log(x)  # guilty
        model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(4), keras.layers.Lambda(logarithm)])
        model.compile("adam", "mse")
        model.fit(X, Y, batch_size=8, verbose=0)
    """,
}


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.slow
def test_libraries(job, library):
    assert_blames(job.run(LIBRARIES[library]), "math", "log", step=0)


def test_heal_redoes_a_step_without_its_bad_sample(job):
    ran = job.run("X[19, 2] = X[70, 0] = np.nan; train(mse, optax.sgd(0.05, momentum=0.9))", "--heal")
    samples = assert_healed(ran, "without_samples")["actions"][0]["samples"]
    assert samples == [{"step": 2, "samples": [3]}, {"step": 8, "samples": [6]}]


def test_heal_skips_a_batch_with_no_sound_sample(job):
    source = """
        X[16:24, 2] = X[64:72, 0] = np.nan
        if len(sys.argv) > 1:
            sound = [each for each in batches() if np.isfinite(each[0]).all()]
            batches = lambda steps: sound
        print(train(mse, optax.sgd(0.05, momentum=0.9))["w2"].ravel().tolist())
    """
    ran = job.run(source, "--heal")
    assert assert_healed(ran, "skip")["actions"][0]["steps"] == [2, 8]
    assert last_numbers(ran) == last_numbers(job.unwatched("without the bad batches"))


def test_heal_retries_a_fault_that_comes_and_goes(job):
    source = SCRIPTS / "heal_retries_fault_comes.py"
    ran = job.run(source, "--heal")
    assert_healed(ran, "retry")
    assert "nan" not in ran.stdout


def test_the_loss_is_told_from_an_accuracy_in_an_nnx_step(job):
    source = SCRIPTS / "loss_told_from_accuracy.py"
    ran = job.run(source)
    assert (ran.report["status"], ran.report["history"]["loss"]) == ("healthy", last_numbers(ran)), ran.stderr


def test_the_records_of_a_pytorch_loader_are_named_and_left_out(job):
    packages = Path(find_spec("torch").origin).parents[1]
    ran = job.run(SCRIPTS / "torch_loader.py", "--heal", environment={"TORCH_PACKAGES": str(packages)})
    assert assert_healed(ran, "without_samples")["steps_redone"] == 1 and "nan" not in ran.stdout
    assert [record["name"] for record in ran.finding["scan"]["records"]] == ["row-43", "row-100"]
