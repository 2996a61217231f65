"""What a TensorFlow run keeps when it meets a NaN. Each script does several things, since starting one is slow."""

import textwrap
from pathlib import Path

import pytest
from harness import last_numbers

SCRIPTS = Path(__file__).with_name("scripts")

SETUP = """
    import json
    model, optimizer = mlp(layers.BatchNormalization()), keras.optimizers.Adam(1e-2)
    def loss_of(x, y):
        return tf.reduce_mean(tf.square(model(x, training=True) - y))
    def show():
        slots = optimizer.variables() if IS_OLD else optimizer.variables
        print(json.dumps([float(np.sum(each.numpy())) for each in (*model.weights, *slots)]))
"""
LOOPS = {
    "fit": """
    def epoch():
        model.fit(X[:40], Y[:40], batch_size=8, shuffle=False, verbose=0,
                  callbacks=[keras.callbacks.ModelCheckpoint("last.weights.h5", save_weights_only=True)])
    model.compile(optimizer, "mse")
    """,
    "eager": """
    manager = tf.train.CheckpointManager(tf.train.Checkpoint(model=model, optimizer=optimizer), "saved", 1)
    def epoch():
        train(model, loss_of, optimizer, eagerly, 5)
        manager.save()
    """,
}


@pytest.mark.parametrize("loop", LOOPS)
def test_a_dead_run_keeps_its_checkpoint_and_goes_on_from_the_rescue_file(tf_job, loop):
    source = """
    epoch()
    show()
    X[0, 0] = np.nan
    try:
        epoch()
        print("not stopped")
    finally:
        model.save_weights("final.weights.h5")
        show()
    """
    ran = tf_job.write(SETUP + LOOPS[loop] + source).by_default()
    assert (ran.status, ran.finding["cause"], ran.report["stopped"]) == (86, "data", True), ran.stderr
    assert "Traceback" not in ran.stderr and "not stopped" not in ran.stdout
    good, restored = (line for line in ran.stdout.splitlines() if line.startswith("["))
    assert restored == good and ran.report["rescue"]["updates"] == 5

    check = """
    show()
    for path in ("final.weights.h5", tf.train.latest_checkpoint("saved") or "last.weights.h5"):
        if path.endswith(".h5"):
            model.load_weights(path)
        else:
            tf.train.Checkpoint(model=model).restore(path).expect_partial()
        assert all(np.isfinite(each).all() for each in model.get_weights())
    """
    pasted = textwrap.indent("\n".join(ran.report["rescue"]["load"]), "    ")
    resumed = tf_job.write(SETUP + pasted + check).unwatched()
    assert (resumed.status, resumed.stdout.strip()) == (0, good), resumed.stderr


def test_a_sweep_that_restores_its_weights_is_left_alone_and_its_models_are_freed(tf_job):
    source = SCRIPTS / "sweep_restores_weights_left_alone.py"
    ran = tf_job.write(source).by_default()
    assert (ran.status, ran.finding["step"], ran.report["stopped"]) == (0, 1, False), ran.stderr
    assert ran.stdout.endswith(" save\n" if tf_job.is_old else "[True, True] save\n")  # 2.3 keeps them by itself


OWN_SCALER = """
    import json
    def scaled_training(wrap, steps, penalty=lambda weight: 0):
        weight, scale = tf.Variable(tf.ones((8, 1))), tf.Variable(2.0**20, trainable=False)
        def take_step(x, y):
            with tf.GradientTape() as tape:
                narrow = tf.cast(weight, "float16")
                loss = tf.reduce_mean(tf.square(x @ narrow - y)) + penalty(narrow)
                scaled = loss * tf.cast(scale, "float16")
            gradient = tape.gradient(scaled, weight) / scale
            if tf.reduce_all(tf.math.is_finite(gradient)):
                weight.assign_sub(0.05 * gradient)
            else:
                scale.assign(tf.maximum(scale / 2, 1))
            return loss
        take_step, x, y = wrap(take_step), tf.constant(X[:8], "float16"), tf.constant(Y[:8], "float16")
        return [float(take_step(x, y)) for _ in range(steps)]
"""


def test_a_hand_written_scaler_is_healthy_and_its_history_is_unscaled(tf_job):
    source = "    print(json.dumps(scaled_training(eagerly, 16) + scaled_training(tf.function, 16)))"
    ran = tf_job.run(OWN_SCALER + source, "--heal")
    assert (ran.status, ran.report["status"]) == (0, "healthy"), ran.stderr
    assert ran.report["history"]["loss"] == pytest.approx(last_numbers(ran), rel=1e-3)
    assert last_numbers(ran)[15] < last_numbers(ran)[0]


def test_a_scaler_that_never_updates_is_dead(tf_job):
    source = "    scaled_training(tf.function, 160, lambda weight: tf.sqrt(weight - tf.stop_gradient(weight))[0, 0])"
    ran = tf_job.write(OWN_SCALER + source).by_default()
    assert (ran.finding["op"], ran.report["dead"], ran.report["stopped"]) == ("Sqrt", True, False), ran.stderr
    assert ran.report["rescue"]
