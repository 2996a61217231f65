import json

import numpy as np
import pytest
from harness import Job, assert_blames, assert_healed, assert_untouched, environment_python, last_numbers

PRELUDE = """\
import os, sys
os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=2"
from functools import partial
import jax, jax.numpy as jnp, numpy as np, optax

rng = np.random.RandomState(0)
X = rng.normal(size=(128, 8)).astype("float32")
Y = X[:, :1] + 2
params = {name: jnp.asarray(rng.normal(0, 0.3, (8, size)), "float32") for name, size in (("w1", 8), ("w2", 1))}


def mlp(p, x):
    return jnp.tanh(x @ p["w1"]) @ p["w2"]


def mse(p, x, y):
    return jnp.mean((mlp(p, x) - y) ** 2)


def batches(steps=12):
    return ((X[step % 16 * 8 :][:8], Y[step % 16 * 8 :][:8]) for step in range(steps))


def train(loss_of, optimizer=optax.adam(1e-2), steps=12):
    @partial(jax.jit, donate_argnums=(0, 1))
    def step(p, slots, x, y):
        loss, gradients = jax.value_and_grad(loss_of)(p, x, y)
        updates, slots = optimizer.update(gradients, slots, p)
        return optax.apply_updates(p, updates), slots, loss

    p = jax.tree.map(jnp.copy, params)
    slots = optimizer.init(p)
    for x, y in batches(steps):
        p, slots, loss = step(p, slots, x, y)
        print(repr(float(loss)))
    return p


"""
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
    ran = job.run("""
        X[43, 2] = -999
        train(lambda p, x, y: mse(p, jnp.where(x == -999, jnp.nan, x), y))  # guilty
    """)
    assert_blames(ran, "unknown", fix=False, step=5)


def test_healthy_run_with_masks_evaluation_and_initialisation(job):
    source = """
        def loss_of(p, x, y):
            print("traced")
            labels = jnp.where(x[:, :1] > 1, jnp.nan, y)
            scores = jax.nn.softmax(x + jnp.array([0.0] * 7 + [-jnp.inf]))
            return jnp.mean((mlp(p, scores) - jnp.nan_to_num(labels)) ** 2)
        print(jax.jit(lambda key: jax.random.normal(key, (2,)))(jax.random.key(0)))
        p = train(loss_of, optax.chain(optax.clip_by_global_norm(1), optax.adamw(1e-2)))
        print(jax.jit(mse)(p, X, Y * np.nan), jax.jit(mse).lower(p, X, Y).compile()(p, X, Y), p["w2"].tolist())
    """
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


def test_custom_derivative_and_the_capsule(job):
    source = """
        @jax.custom_vjp
        def soft(x):
            return x
        def backward(x, g):
            return (g * jnp.log(x),)
        soft.defvjp(lambda x: (x, x), backward)
        train(lambda p, x, y: soft(mlp(p, x)).mean())  # guilty
    """
    ran = job.run(source)
    assert_blames(ran, "math", "log", fix=False, phase="backward")
    python, capsule = environment_python("jax"), ran.finding["capsule"]
    replayed = job.whynan("replay", capsule["path"], "--python", python, "--json")
    assert (replayed.status, json.loads(replayed.stdout)["here"]["step"]["device"]["sound"]) == (86, False)
    assert "of 8 not finite" in job.execute(python, capsule["script"]).stdout


def test_precision(job):
    source = """
        def loss_of(p, x, y):
            return jnp.log1p(jnp.exp(40 * mlp(p, x).astype("float16"))).astype("float32").mean()  # guilty
        train(loss_of)
    """
    assert_blames(job.run(source), "precision", "exp")


def test_divergence(job):
    ran = job.run("train(lambda p, x, y: jnp.mean((x @ p['w2'] * 9 - y) ** 2), optax.sgd(0.05), 99)")
    assert (ran.finding["cause"], "apply_updates" in ran.finding["source"]) == ("divergence", True)
    assert "Divide the learning rate" in ran.working_fixes[0]


def test_nan_only_when_compiled_is_backend(job):
    source = """
        X[20, 0] = 255
        def loss_of(p, x, y):
            return mse(p, (x[:, :1] - 255) / (x[:, :1] - 255 + 1e-6) * x / 255, y)  # guilty
        train(loss_of)
    """
    ran = job.run(source)
    assert_blames(ran, "backend", "div", step=2)
    assert "algsimp" in ran.working_fixes[0]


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
def test_the_device_is_named(job, loop):
    assert_blames(job.run(PARALLEL + loop), "data", "div", step=2, replica=1, device="cpu:1")


LIBRARIES = {
    "flax": """
        import flax.linen as nn
        from flax.training.train_state import TrainState
        class Net(nn.Module):
            @nn.compact
            def __call__(self, x):
                return nn.Dense(1)(jnp.log(nn.Dropout(0.1, deterministic=False)(nn.Dense(4)(x))))  # guilty
        weights = jax.jit(Net().init)(jax.random.key(0), X)
        state = TrainState.create(apply_fn=Net().apply, params=weights, tx=optax.adam(0.1))
        @jax.jit
        def step(state, x, key):
            differentiated = jax.value_and_grad(lambda p: state.apply_fn(p, x, rngs={"dropout": key}).mean())
            loss, gradients = differentiated(state.params)
            return state.apply_gradients(grads=gradients), {"loss": loss}
        step(state, X[:8], jax.random.key(1))
    """,
    "equinox": """
        import equinox as eqx
        @eqx.filter_jit
        def step(model, x):
            def loss_of(model):
                return jnp.log(jax.vmap(model)(x)).mean()  # guilty
            loss, gradients = eqx.filter_value_and_grad(loss_of)(model)
            return eqx.apply_updates(model, jax.tree.map(lambda g: -0.1 * g, gradients)), loss
        step(eqx.nn.MLP(8, 4, 8, 1, key=jax.random.key(0)), X[:8])
    """,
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
def test_libraries(job, library):
    assert_blames(job.run(LIBRARIES[library]), "math", "log", step=0)


def test_heal_skips_a_bad_batch(job):
    source = """
        X[19, 2] = X[70, 0] = np.nan
        if len(sys.argv) > 1:
            sound = [each for each in batches() if np.isfinite(each[0]).all()]
            batches = lambda steps: sound
        print(train(mse, optax.sgd(0.05, momentum=0.9))["w2"].ravel().tolist())
    """
    ran = job.run(source, "--heal")
    assert assert_healed(ran, "skip")["actions"][0]["samples"] == [
        {"step": 2, "samples": [3]},
        {"step": 8, "samples": [6]},
    ]
    assert last_numbers(ran) == last_numbers(job.unwatched("without the bad batches"))


def test_heal_retries_a_fault_that_comes_and_goes(job):
    source = """
        import itertools
        from jax.extend.core import Primitive
        from jax.interpreters import mlir
        calls, flaky = itertools.count(1), Primitive("flaky_copy")
        def kernel(x):
            return np.asarray(x) * np.float32(np.nan if next(calls) % 6 == 0 else 1)
        flaky.def_impl(lambda x: jnp.asarray(kernel(x)))
        flaky.def_abstract_eval(lambda x: x)
        mlir.register_lowering(flaky, mlir.lower_fun(lambda x: jax.pure_callback(kernel, x, x), multiple_results=False))
        train(lambda p, x, y: mse(p, flaky.bind(x), y))
    """
    ran = job.run(source, "--heal")
    assert_healed(ran, "retry")
    assert "nan" not in ran.stdout


def test_the_loss_is_told_from_an_accuracy_in_an_nnx_step(job):
    source = """
        from flax import nnx
        model = nnx.Sequential(nnx.Linear(8, 4, rngs=nnx.Rngs(0)), nnx.BatchNorm(4, rngs=nnx.Rngs(0)))
        optimizer = nnx.Optimizer(model, optax.adam(0.01), wrt=nnx.Param)
        @nnx.jit
        def step(model, optimizer, x, y):
            def loss_of(model):
                logits = model(x)
                return ((logits - y) ** 2).mean(), (logits.argmax(1) == 0).mean()
            (loss, accuracy), gradients = nnx.value_and_grad(loss_of, has_aux=True)(model)
            optimizer.update(model, gradients)
            return accuracy, loss
        print([float(step(model, optimizer, x, y)[1]) for x, y in batches(3)])
    """
    ran = job.run(source)
    assert (ran.report["status"], ran.report["history"]["loss"]) == ("healthy", last_numbers(ran)), ran.stderr
