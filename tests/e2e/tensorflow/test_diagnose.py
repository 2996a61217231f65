import json
from pathlib import Path

import pytest
from harness import assert_blames, assert_healed, assert_untouched
from tf_job import FAULTY_KERNEL, FLAKY_KERNEL

from whynan.stack import audit

SCRIPTS = Path(__file__).with_name("scripts")

MIXED = """
    precision = getattr(keras.mixed_precision, "experimental", keras.mixed_precision)
    (getattr(precision, "set_policy", None) or precision.set_global_policy)("mixed_float16")
"""
STRETCH = """
    X[44] = 255
    class Stretch(layers.Layer):
        def call(self, x):
            low, high = tf.reduce_min(x, 1, keepdims=True), tf.reduce_max(x, 1, keepdims=True)
            return (x - low) / (high - low{})  # guilty
    model = keras.Sequential([keras.Input((8,)), Stretch(), layers.Dense(16), layers.Dropout(0.2), layers.Dense(1)])
"""
DISTANCE = """
    X[44] = X[45]
    model = mlp()
    def loss_of(x, y):
        apart = model(x[::2]) - model(x[1::2])
        return tf.reduce_mean(tf.sqrt(tf.reduce_sum(tf.square(apart), 1)))  # guilty
"""
# Of another length than any faulty one: within one second, Python would take the rewritten file for unchanged.
SOUND_KERNEL = FAULTY_KERNEL.replace("1e30", "1")
ON_SECOND_DEVICE = """
    class Backbone(layers.Layer):
        def call(self, x):
            with tf.device("/CPU:1"):
                return tf.nn.softsign(x)  # guilty
    fit(mlp(Backbone()), keras.optimizers.SGD(0.05))
"""


def with_faulty_kernel(job, source):
    job.write(FAULTY_KERNEL, "faulty_kernel.py", prelude="").write(source)
    script = job.folder / "train.py"
    script.write_text("import faulty_kernel\n" + script.read_text())
    return job


def test_healthy_runs_are_unchanged(tf_job):
    source = SCRIPTS / "healthy_runs_are_unchanged.py"
    assert assert_untouched(tf_job, source, steps=48).report["updates"] == 48


@pytest.mark.slow
def test_fit_names_the_sample_and_its_capsule_travels(tf_job):
    ran = tf_job.write(STRETCH.format("") + "    fit(model)").whynan("run", "--", tf_job.real_python, "train.py")
    assert_blames(ran, "data", "RealDiv", step=5, samples=[4], approximate_replay=False)
    assert any("(x - low) / tf.maximum(high - low, 1e-8)" in fix for fix in ran.working_fixes)
    capsule = ran.finding["capsule"]
    replayed = tf_job.whynan("replay", capsule["path"], "--python", tf_job.real_python, "--json")
    here = json.loads(replayed.stdout)["here"]
    assert (replayed.status, here["op"]["cpu_sound"], here["step"]["device"]["sound"]) == (86, False, False)
    assert "cpu: 8 of 64 not finite" in tf_job.execute(tf_job.real_python, capsule["script"]).stdout


@pytest.mark.parametrize("wrap", ["tf.function", "eagerly", "lambda step: tf.function(step, **XLA)"])
@pytest.mark.slow
def test_backward_op_gets_its_forward_line(tf_job, wrap):
    ran = tf_job.run(DISTANCE + f"    train(model, loss_of, wrap={wrap})")
    assert_blames(ran, "math", "Sqrt", phase="backward", step=5, confidence="proven")


def test_compiled_model_under_an_eager_tape(tf_job):
    ran = tf_job.run(DISTANCE + "    train(model, tf.function(loss_of), wrap=eagerly)")
    assert_blames(ran, "math", "Sqrt", phase="backward", step=5)


def test_bad_gradients_at_the_end_of_a_run_are_mentioned(tf_job):
    source = """
        weight = tf.Variable([1.0, 2.0])
        for step in range(5):
            with tf.GradientTape() as tape:
                loss = tf.sqrt(tf.reduce_sum(tf.square(weight * float(step != 2))))
            gradient = tape.gradient(loss, weight)
            if not np.isfinite(gradient).all():
                break
            weight.assign_sub(0.1 * gradient)
    """
    ran = tf_job.run(source)
    assert (ran.status, ran.report["status"]) == (0, "healthy")
    assert "Gradients were not finite from step 2 on, and no update used them." in " ".join(ran.stderr.split())


def test_graph_optimiser_is_backend(tf_job):
    ran = tf_job.run(STRETCH.format(" + 1e-6") + "    fit(model)")
    assert_blames(ran, "backend", "RealDiv", confidence="proven")
    assert "'constant_folding': False" in ran.working_fixes[0]


def test_xla_replays_the_same_dropout(tf_job):
    if tf_job.is_old:
        pytest.skip("Keras 2.4 has no jit_compile")
    source = SCRIPTS / "xla_replays_same_dropout.py"
    assert_blames(tf_job.run(source), "math", "Log")


def test_mixed_precision(tf_job):
    source = """
    class Grow(layers.Layer):
        def call(self, x):
            grown = tf.exp(x * 13)  # guilty
            return grown / (1 + grown)
    fit(mlp(Grow()))
    """
    ran = tf_job.run(MIXED + source)
    assert_blames(ran, "precision", "Exp")
    assert "mixed_bfloat16" in ran.working_fixes[0] and "all of call()" in ran.working_fixes[1]


def test_loss_scaling_overflows_are_routine(tf_job):
    ran = assert_untouched(tf_job, MIXED + "    fit(mlp())")
    assert ran.report["skipped_steps"] > 0
    assert max(ran.report["history"]["loss"]) < 100


def test_divergence_tries_a_lower_rate(tf_job):
    source = SCRIPTS / "divergence_tries_lower_rate.py"
    ran = tf_job.run(source)
    assert (ran.finding["cause"], "apply_gradients" in ran.finding["source"]) == ("divergence", True)
    assert "Divide the learning rate" in ran.working_fixes[0]


@pytest.mark.parametrize("wrap", ["tf.function", "eagerly"])
def test_bad_input_and_bad_weight(tf_job, wrap):
    loop = f"train(model, lambda x, y: tf.reduce_mean(tf.square(model(x) - y)), wrap={wrap})"
    ran = tf_job.run(f"X[19, 2] = np.nan; model = mlp(); {loop}")
    assert (ran.finding["cause"], ran.finding["samples"], ran.finding["step"]) == ("data", [3], 2)
    ran = tf_job.run(f"model = mlp(); model.layers[-1].bias.assign([np.inf]); {loop}")
    assert (ran.finding["cause"], ran.finding["phase"]) == ("state", "init")
    assert ran.finding["tensor"].endswith("bias")


@pytest.mark.slow
def test_fault_inside_a_recurrent_loop(tf_job):
    source = SCRIPTS / "fault_inside_recurrent_loop.py"
    assert_blames(tf_job.run(source), "data", "Sqrt", samples=[4])


def test_script_that_checks_its_own_numbers(tf_job):
    source = SCRIPTS / "script_checks_own_numbers.py"
    assert_blames(tf_job.run(source), "math", "Log")


def test_other_errors_pass_untouched(tf_job):
    ran = tf_job.run("model = mlp(); train(model, lambda x, y: tf.gather(model(x), tf.cast(y * 99, tf.int32)))")
    assert (ran.status, ran.report["status"], ran.report["probe_failure"]) == (1, "unwatched", None)
    assert "InvalidArgumentError" in ran.stderr and "_whynan" not in ran.stderr


@pytest.mark.slow
def test_mirrored_strategy_names_the_empty_replica(tf_job):
    ran = tf_job.run(SCRIPTS / "mirrored_strategy_names_empty_replica.py")
    assert (ran.finding["op"], ran.finding["replica"], ran.finding["step"]) == ("Mean", 1, 2), ran.stderr
    assert "no sample" in " ".join(ran.finding["remarks"]), ran.stderr


@pytest.mark.slow
def test_several_steps_a_call_says_how_to_get_a_verdict(tf_job):
    option = "experimental_steps_per_execution" if tf_job.is_old else "steps_per_execution"
    ran = tf_job.run(STRETCH.format("") + f"    fit(model, {option}=4)")
    assert (ran.status, ran.finding["cause"], ran.finding["step"]) == (86, "unknown", 1)
    assert "steps_per_execution=1" in ran.stderr


def test_wrong_kernel_on_a_second_device(tf_job):
    ran = with_faulty_kernel(tf_job, ON_SECOND_DEVICE).watched()
    assert_blames(ran, "backend", "Softsign", device="cpu:1")
    assert (ran.outcomes["op_on_cpu"], ran.outcomes["audit"]) == ("finite", "nonfinite")


@pytest.mark.slow
def test_audit_finds_finite_garbage_and_clears_a_sound_device(tf_job):
    with_faulty_kernel(tf_job, ON_SECOND_DEVICE).write(FAULTY_KERNEL.replace("1e30", "1.5"), "faulty_kernel.py", "")
    assert_blames(tf_job.watched("--audit"), "backend", "Softsign", step=0)
    tf_job.write(SOUND_KERNEL, "faulty_kernel.py", "")
    assert "ops agree with the CPU" in tf_job.watched("--audit").report["notes"][0]


def test_training_function_can_still_be_exported(tf_job):
    source = SCRIPTS / "training_function_can_still_be.py"
    assert assert_untouched(tf_job, source, steps=1).stdout.endswith("False\n")


@pytest.mark.slow
def test_compare_shows_the_cpu_run_finite(tf_job):
    hidden = '__import__("os").environ.get("CUDA_VISIBLE_DEVICES")'
    with_faulty_kernel(tf_job, ON_SECOND_DEVICE.replace('"/CPU:1"', f'"/CPU:0" if {hidden} else "/CPU:1"'))
    ran = tf_job.whynan("compare", "--json", "--", *tf_job.python, "train.py")
    runs = json.loads(ran.stdout)["runs"]
    assert [(run["name"], run["finite"]) for run in runs] == [("cpu:1", False), ("cpu", True)]


def test_ampere_on_cuda_10_bears_on_a_backend_verdict():
    software = {"tensorflow": "2.3.0", "cuda": "10.1", "cudnn": "7"}
    problems = audit.audit_run({"software": software, "devices": [{"device": "cuda:0", "name": "GeForce RTX 3090"}]})
    assert "10.1" in audit.bearing_on(problems, "backend", "Conv2D")[0]["summary"]


@pytest.mark.slow
def test_keras_on_pytorch(cold_job):
    source = SCRIPTS / "keras_on_pytorch.py"
    assert_blames(cold_job.run(source, environment={"KERAS_BACKEND": "torch"}), "data", "div", step=5, samples=[4])


@pytest.mark.slow
def test_heal_switches_the_guilty_optimisation_off(tf_job):
    ran = tf_job.run(STRETCH.format(" + 1e-6") + "    fit(model)", "--heal")
    heal = assert_healed(ran, "uncompiled")
    assert len(ran.stdout.splitlines()) == 16 and "nan" not in ran.stdout
    assert tf_job.watched("--remedies", heal["remedies_file"]).report["status"] == "healthy"


@pytest.mark.slow
def test_heal_pins_a_wrong_kernel_to_the_cpu(tf_job):
    ran = with_faulty_kernel(tf_job, ON_SECOND_DEVICE).watched("--heal")
    assert assert_healed(ran, "cpu")["steps_redone"] == 1
    tf_job.write(SOUND_KERNEL, "faulty_kernel.py", "")
    losses = [[float(line.split()[1]) for line in run.stdout.splitlines()] for run in (ran, tf_job.unwatched())]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)


@pytest.mark.parametrize("wrap", ["tf.function", "eagerly"])
@pytest.mark.parametrize(
    ("cells", "action"), [("X[19, 2] = X[70, 0]", "without_samples"), ("X[16:24] = X[64:72]", "skip")]
)
def test_heal_redoes_a_bad_batch_or_skips_it(tf_job, wrap, cells, action):
    loop = f"train(model, lambda x, y: tf.reduce_mean(tf.square(model(x) - y)), wrap={wrap})"
    ran = tf_job.run(f"{cells} = np.nan; model = mlp(); {loop}", "--heal")
    assert assert_healed(ran, action)["actions"][0]["steps"] == [2, 8]
    assert ran.stdout.count("nan") == (0 if (wrap, action) == ("tf.function", "without_samples") else 2)


def test_heal_retries_a_flaky_kernel(tf_job):
    with_faulty_kernel(tf_job, ON_SECOND_DEVICE).write(FLAKY_KERNEL, "faulty_kernel.py", "")
    ran = tf_job.watched("--heal")
    assert_healed(ran, "retry")
    assert "inf" not in ran.stdout and "nan" not in ran.stdout


@pytest.mark.parametrize("code", ["converted", "unconverted"])
def test_lines_below_a_backslash_are_those_of_the_file(tf_job, code):
    ran = tf_job.run(SCRIPTS / "backslash_continuations.py", environment={"CODE": code})
    assert ran.finding["source"].endswith(f"# {code}"), ran.stderr


def test_a_nan_that_a_max_pool_makes_finite_is_data(tf_job):
    source = """
    X[19, 2] = np.nan
    image = [layers.Reshape((4, 4, 1)), layers.Conv2D(32, 1), layers.MaxPool2D(2), layers.Conv2D(32, 2)]
    fit(mlp(*image, layers.Flatten()))
    """
    ran = tf_job.run(source)
    assert (ran.finding["cause"], ran.finding["samples"], ran.finding["phase"]) == ("data", [3], "input"), ran.stderr


@pytest.mark.slow
def test_first_update_of_a_large_model_with_no_float64_kernel_is_divergence(tf_job):
    source = """
    X, Y = np.abs(X), Y + 20
    image = [layers.Reshape((2, 2, 4)), layers.BatchNormalization(), layers.Flatten()]
    model = mlp(*image, layers.Dense(1300, "relu"), layers.Dense(1300, "relu"))
    train(model, lambda x, y: tf.reduce_mean(tf.square(tf.exp(model(x)) - y)), keras.optimizers.Adam(0.1))
    """
    ran = tf_job.run(source)
    assert (ran.finding["cause"], ran.finding["step"]) == ("divergence", 1), ran.stderr
    assert "Divide the learning rate" in ran.working_fixes[0]
