"""A JAX job goes on after a finding, keeps its checkpoints and its memory, and can train on from the rescue file."""

import json
import pickle

import numpy as np
import pytest
import test_jax

job = test_jax.job

STEP = """
    import pickle
    optimizer = optax.adam(1e-2)
    def update(p, slots, x, y):
        loss, gradients = jax.value_and_grad(mse)(p, x, y)
        updates, slots = optimizer.update(gradients, slots, p)
        return optax.apply_updates(p, updates), slots, loss
    def save(content, name):
        with open(name, "wb") as file:
            pickle.dump(jax.device_get(content), file)
"""
QUICK = ("--budget", "0")


def is_finite(path):
    return all(np.isfinite(each).all() for each in pickle.loads(path.read_bytes()).values())


def resumed(job, source, ran):
    """The script unwatched, with the printed lines pasted in."""
    lines = "\n    ".join(ran.report["rescue"]["load"])
    again = job.write(source.replace("# resume", f"{lines}\n    first = {ran.report['rescue']['updates']}")).unwatched()
    assert again.status == 0, again.stderr
    return again


def test_a_dead_run_keeps_its_checkpoint_and_trains_on_from_the_rescue_file(job):
    source = """
    step, first = jax.jit(update, donate_argnums=(0, 1)), 0
    slots = optimizer.init(params)
    # resume
    try:
        for number, (x, y) in list(enumerate(batches()))[first:]:
            x = x * (np.nan if number == 5 and len(sys.argv) == first + 1 else 1)
            params, slots, loss = step(params, slots, x, y)
            if number % 4 == 3:
                save(params, "latest")
    finally:
        save(params, "final")
    print(params["w2"].tolist())
    """
    ran = job.write(STEP + source).by_default(*QUICK)
    assert (ran.status, ran.report["stopped"], ran.report["steps_watched"]) == (86, True, 8), ran.stderr
    assert is_finite(job.folder / "latest") and is_finite(job.folder / "final")
    assert job.unwatched("sound").stdout == resumed(job, STEP + source, ran).stdout


def test_scripts_that_cope_are_left_to_finish(job):
    source = """
    step, gradient, results = jax.jit(update), jax.jit(jax.grad(mse)), {}
    def skipping(p, spoiled):
        slots = optimizer.init(p)
        for number, (x, y) in enumerate(batches(6)):
            *new, loss = step(p, slots, x * (np.nan if number in spoiled else 1), y)
            open("log.txt", "a").close()
            if np.isfinite(loss):
                p, slots = new
            save(p, "skipping.pkl")
        return p
    def keeping_the_best(p, spoiled):
        slots = optimizer.init(p)
        for number, (x, y) in enumerate(batches(6)):
            p, slots, loss = step(p, slots, x * (np.nan if number in spoiled else 1), y)
            best = p if np.isfinite(p["w1"]).all() else best
            np.savez("best.npz", **best)
        return p
    def by_hand(p, spoiled):
        for number, (x, y) in enumerate(batches(6)):
            p = jax.tree.map(lambda p, g: p - 0.01 * g, p, gradient(p, x * (np.nan if number in spoiled else 1), y))
        save(p, f"trial-{len(results)}.pkl")
        return p
    for trial in [(skipping, [0, 3]), (keeping_the_best, [3]), (by_hand, []), (by_hand, [2]), (skipping, [5])]:
        fresh = {name: jnp.asarray(rng.normal(0, 0.3, each.shape), "float32") for name, each in params.items()}
        results[len(results)] = trial[0](fresh, trial[1])
        save(results, "results.pkl")
        print(results[len(results) - 1]["w2"].sum())
    """
    ran = job.write(STEP + source).by_default(*QUICK)
    assert (ran.status, ran.report["status"], ran.report["stopped"]) == (0, "nonfinite", False), ran.stderr
    assert (ran.finding["step"], ran.finding["weights_hit"]) == (0, False)
    assert ran.stdout == job.unwatched().stdout


def test_a_step_that_skips_every_update_is_not_healthy(job):
    source = """
        def loss_of(p, x, y):
            return jnp.sqrt(jnp.sum((mlp(p, x) - mlp(p, x)) ** 2))  # guilty
        train(loss_of, optax.apply_if_finite(optax.sgd(0.1), 999), 42)
    """
    ran = job.write(source).by_default()
    assert (ran.status, ran.finding["cause"], ran.finding["op"]) == (0, "math", "sqrt"), ran.stderr


SAVERS = {
    "equinox": """
    import equinox as eqx
    model, first = eqx.nn.MLP(8, 1, 8, 1, dtype=jnp.bfloat16, key=jax.random.key(0)), 0
    @eqx.filter_jit(donate="all")
    def step(model, x):
        loss, gradients = eqx.filter_value_and_grad(lambda model: (jax.vmap(model)(x) ** 2).mean())(model)
        return eqx.apply_updates(model, jax.tree.map(lambda g: -0.1 * g, gradients)), loss
    # resume
    for number in range(first, 4):
        model, loss = step(model, X[:8] * (np.nan if number == 2 and not first else 1))
        eqx.tree_serialise_leaves(f"model-{number}.eqx", model)
    """,
    "flax": """
    from flax import serialization
    step, slots, first = jax.jit(update), optimizer.init(params), 0
    # resume
    for number, (x, y) in list(enumerate(batches(4)))[first:]:
        params, slots, loss = step(params, slots, x * (np.nan if number == 2 and not first else 1), y)
        with open("out.bin", "wb") as file:
            file.write(serialization.to_bytes(params))
    """,
    "keras": """
    os.environ["KERAS_BACKEND"] = "jax"
    import keras
    model, first = keras.Sequential([keras.Input((8,)), keras.layers.Dense(4), keras.layers.Dense(1)]), 0
    model.compile("adam", "mse")
    # resume
    X[19] = 0 if first else np.nan
    saver = keras.callbacks.ModelCheckpoint("model.weights.h5", save_weights_only=True, save_freq=2)
    model.fit(X[:32], Y[:32], batch_size=8, verbose=0, shuffle=False, callbacks=[saver])
    """,
}


@pytest.mark.parametrize("library", SAVERS)
def test_libraries_do_not_save_bad_weights(job, library):
    ran = job.write(STEP + SAVERS[library]).by_default(*QUICK)
    assert (ran.status, ran.report["stopped"], ran.report["rescue"]["updates"]) == (86, True, 2), ran.stderr
    assert all(path.stat().st_size for path in job.folder.glob("*.*"))
    resumed(job, STEP + SAVERS[library], ran)


def test_a_large_donated_state_is_not_copied_and_is_replayed_from_disk(job):
    source = """
    import resource
    def peak():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    @partial(jax.jit, donate_argnums=0)
    def step(p, x):
        loss, gradient = jax.value_and_grad(lambda w: jnp.mean((x @ w[:8, :8]) ** 2))(p)
        return p - 0.01 * gradient, loss
    weights = jnp.ones((3600, 3600)).block_until_ready()
    before = peak()
    for number, (x, y) in enumerate(batches(4)):
        old, (weights, loss) = weights, step(weights, x * (np.nan if number == 3 else 1))
        if loss.block_until_ready() > 0 and number == 2:
            print([peak() - before, int(old.is_deleted())])
    """
    ran = job.write(source).by_default()
    (watched, was_donated), (unwatched, _) = json.loads(ran.stdout), json.loads(job.unwatched().stdout)
    assert was_donated and watched < unwatched + 30  # the weights take 49 MB
    assert (ran.status, ran.finding["approximate_replay"], ran.outcomes["replay"]) == (86, True, "nonfinite")
    with np.load(job.folder / "whynan-out" / ran.report["rescue"]["path"]) as rescue:
        assert ran.report["rescue"]["updates"] == 0 and (rescue["weights"] == 1).all()


def test_what_is_patched_pickles_and_copies_as_it_would_unwatched(job):
    source = """
    import copy, pickle
    @jax.pmap
    def mapped(x):
        return x
    class Codec:
        encode = pickle.dumps
    for each in (jax.jit, jax.pmap, jax.jit(mse), mapped, np.save, np.load, jnp.save, pickle.dump):
        for way in (lambda each: pickle.loads(Codec().encode(each)), copy.copy, copy.deepcopy):
            try:
                print(way(each) is each)
            except Exception as error:
                print(type(error))
    train(mse, steps=1)
    """
    ran = job.write(source).by_default()
    assert (ran.status, ran.stdout) == (0, job.unwatched().stdout), ran.stderr
