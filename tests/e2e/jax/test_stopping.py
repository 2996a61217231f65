"""A JAX job goes on after a finding, keeps its checkpoints and its memory, and can train on from the rescue file."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest

from e2e.jax import test_diagnose

SCRIPTS = Path(__file__).with_name("scripts")

job = test_diagnose.job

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
    assert not list(job.folder.glob("whynan-out/runs/*/kept-*"))
    assert ran.stdout == job.unwatched().stdout


def test_a_step_that_skips_every_update_is_not_healthy(job):
    source = SCRIPTS / "step_skips_every_update.py"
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
@pytest.mark.slow
def test_libraries_do_not_save_bad_weights(job, library):
    ran = job.write(STEP + SAVERS[library]).by_default(*QUICK)
    assert (ran.status, ran.report["stopped"], ran.report["rescue"]["updates"]) == (86, True, 2), ran.stderr
    assert all(path.stat().st_size for path in job.folder.glob("*.*"))
    resumed(job, STEP + SAVERS[library], ran)


def test_a_large_donated_state_is_not_copied_and_is_replayed_from_disk(job):
    source = SCRIPTS / "large_donated_state_not_copied.py"
    ran = job.write(source).by_default()
    (watched, was_donated), (unwatched, _) = json.loads(ran.stdout), json.loads(job.unwatched().stdout)
    assert was_donated and watched < unwatched + 30  # the weights take 49 MB
    assert (ran.status, ran.finding["approximate_replay"], ran.outcomes["replay"]) == (86, True, "nonfinite")
    with np.load(job.folder / "whynan-out" / ran.report["rescue"]["path"]) as rescue:
        assert ran.report["rescue"]["updates"] == 0 and (rescue["weights"] == 1).all()


def test_what_is_patched_pickles_and_copies_as_it_would_unwatched(job):
    source = SCRIPTS / "what_patched_pickles_and_copies.py"
    ran = job.write(source).by_default()
    assert (ran.status, ran.stdout) == (0, job.unwatched().stdout), ran.stderr
