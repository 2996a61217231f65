"""Real MegEngine, in an environment of its own."""

import hashlib
import json
import zipfile
from pathlib import Path

import pytest
from harness import SUPPORT, Job, assert_blames, assert_healed, assert_untouched, environment_python, last_numbers

SCRIPTS = Path(__file__).with_name("scripts")

pytestmark = pytest.mark.old

PRELUDE = (SUPPORT / "toy_megengine.py").read_text() + "\n\n"


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path, lambda: [environment_python("mge")], PRELUDE)


def test_a_healthy_run_is_untouched(job):
    source = SCRIPTS / "healthy_run_untouched.py"
    ran = job.run(source)
    assert (ran.status, ran.report["status"], ran.report["steps_watched"]) == (0, "healthy", 18), ran.stderr
    assert ran.stdout == job.unwatched().stdout
    assert "jit.trace is not watched" in ran.stderr


def test_memory_stays_flat_through_training_and_evaluation(job):
    source = SCRIPTS / "memory_stays_flat_through_training.py"
    assert assert_untouched(job, source, 63).stdout.split()[-2:] == ["True", "True"]


def test_an_unregularised_gram_matrix_whose_loss_recovers(job):
    ran = job.run(
        SCRIPTS / "unregularised_gram_matrix_whose_loss.py",
        "--no-stop",
    )
    assert_blames(ran, "precision", "SQRT", fix=False, step=2, module="Subspace", weights_hit=False)
    assert [line.endswith("nan") for line in ran.stdout.splitlines()] == [step % 3 == 2 for step in range(10)]
    assert ran.finding["condition"]["op"] == "MatrixInverse" and float(ran.finding["condition"]["number"]) > 1e7
    assert "the loss can be normal again" in ran.stderr and "condition number" in ran.stderr
    assert [each["step"] for each in ran.finding["recurrence"]["examined"]] == [2, 5, 8]


def test_a_derivative_at_its_pole_and_the_capsule(job):
    ran = job.run(SCRIPTS / "derivative_at_pole_and_capsule.py")
    assert_blames(ran, "math", "POW", step=3, phase="backward", weights_hit=True)
    assert ran.outcomes["float64"] == "nonfinite"
    saved, python = ran.finding["capsule"], environment_python("mge")
    replayed = job.whynan("replay", saved["path"], "--python", python)
    assert replayed.status == 86 and "not finite" in replayed.stdout, replayed.stdout + replayed.stderr
    standalone = job.execute(python, saved["script"])
    assert standalone.stdout.startswith("cpu: ") and not standalone.stdout.startswith("cpu: 0 of"), standalone.stderr

    with zipfile.ZipFile(job.folder / saved["path"]) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    manifest = json.loads(members["manifest.json"])
    manifest["step"]["ops"][0]["kwargs"]["op"] = "ExternOpr"
    members["manifest.json"] = text = json.dumps(manifest).encode()
    members["manifest.sha256"] = hashlib.sha256(text).hexdigest()
    with zipfile.ZipFile(job.folder / "other.zip", "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    refused = job.whynan("replay", "other.zip", "--python", python)
    assert refused.status == 2 and "not among the ops" in " ".join(refused.stderr.split())


def test_a_bad_sample_in_a_data_set_on_the_device_with_accumulation(job):
    ran = job.run(SCRIPTS / "bad_sample_in_data_set.py")
    assert_blames(ran, "data", step=5, updates=2, samples=[3], phase="input")


def test_float16_overflow_under_autocast_and_a_scaler(job):
    ran = job.run(SCRIPTS / "float16_overflow_under_autocast.py")
    assert_blames(ran, "precision", "MatrixMul", fix=False, step=4)
    assert ran.outcomes["float32"] == "finite"


@pytest.mark.parametrize("tensor", ["0.weight", "1.running_var"])
def test_state_that_was_bad_from_the_start(job, tensor):
    ran = job.run(f"""
        model = M.Sequential(M.Linear(8, 4), M.BatchNorm1d(4), M.Linear(4, 3))
        state = {{name: np.array(array) for name, array in model.state_dict().items()}}
        state["{tensor}"].flat[1] = np.nan
        model.load_state_dict(state)
        def loss_of(step, x, y):
            return F.nn.cross_entropy(model(x), y)  # guilty
        train(model, loss_of)
    """)
    assert_blames(ran, "state", step=0, phase="init", tensor=tensor, confidence="proven")


def test_divergence_with_a_lower_rate_that_was_tried(job):
    ran = job.run(SCRIPTS / "divergence_with_lower_rate_was.py")
    assert_blames(ran, "divergence")
    assert "Divide the learning rate" in ran.working_fixes[0]


def test_an_update_can_be_the_culprit(job):
    ran = job.run(SCRIPTS / "update_can_be_culprit.py")
    assert_blames(ran, "math", "TRUE_DIV", step=0, phase="update", weights_hit=True)
    assert ran.stdout == ""


def test_an_erratic_gradient_of_the_framework_is_not_blamed_on_the_device(job):
    ran = job.run(SCRIPTS / "erratic_gradient_framework_not_blamed.py")
    assert (ran.status, ran.report["status"]) == (0, "healthy"), ran.stderr


# The script's own calls and the probe's replays both reach the kernels through `apply`.
WRONG_ON_CPU1 = """
    import sys
    internals = sys.modules.get("_whynan_probe.megengine.base.internals")
    def faulty_apply(op, *inputs, apply=internals.apply):
        outputs = apply(op, *inputs)
        if getattr(op, "mode", None) == mge.core.ops.builtin.Elemwise.Mode.TANH and "cpu1" in str(inputs[0].device):
            return apply(mge.core.ops.builtin.Elemwise(mode="MUL"), outputs[0], mge.tensor({factor}, device="cpu1"))
        return outputs
    internals.apply = faulty_apply
    mge.set_default_device("cpu1")
    model = mlp()
    def loss_of(step, x, y):
        out = F.tanh(model(x))  # guilty
        return F.nn.cross_entropy(out, y)
    train(model, loss_of, 5)
"""


@pytest.mark.parametrize(("factor", "flags"), [("np.inf", ()), ("1.5", ("--audit",))])
def test_a_wrong_kernel_on_a_second_device(job, factor, flags):
    ran = job.run(WRONG_ON_CPU1.format(factor=factor), *flags)
    assert_blames(ran, "backend", "TANH", device="cpu1", step=0)


def test_compare_keeps_one_run_on_the_cpu(job):
    job.write(WRONG_ON_CPU1.format(factor="3.0"))
    ran = job.whynan("compare", "--steps", "3", "--", *job.python, "train.py")
    assert ran.status == 86, ran.stdout + ran.stderr


def test_an_error_of_the_script_stays_its_own(job):
    ran = job.run(SCRIPTS / "error_script_stays_own.py")
    plain = job.unwatched()
    assert ran.status == plain.status != 0
    assert "bad input shape" in ran.stderr and "bad input shape" in plain.stderr, ran.stderr + plain.stderr
    assert not (ran.report or {}).get("probe_failure")


def test_references_and_capsule_settings_agree_with_the_real_kernels(job):
    ran = job.run("""
        import json
        from _whynan_probe.oplist.replay.walk import Baseline, Intervention, Replay
        from _whynan_probe.megengine import monitor
        from _whynan_probe.megengine.base import allowed_ops, elementwise, inversion
        from _whynan_probe.megengine.replay import steps
        seen = set()
        class Check(Intervention):
            def apply(self, proceed, node, inputs):
                outputs, operands = proceed(node, inputs), [cell.data for cell in inputs]
                wide = [each.astype("float64") if each.dtype == "float32" else each for each in operands]
                unpacked = allowed_ops.unpack(node.name, json.loads(json.dumps(node.settings)), "cpu")
                for others in node.compute(wide, "cpu", {"float32": "float64"}), unpacked.compute(operands, "cpu1", {}):
                    for real, other in zip(outputs, others):
                        if real.data.shape != other.shape or not np.allclose(real.data, other, 2e-3, 2e-4):
                            print("differs:", node.name, node.settings, real.data.flat[:3], other.flat[:3])
                seen.add(node.name)
                return outputs
        def check(self, manager, backward):
            step = steps.BackwardStep(self._tape, backward, False, None)
            ending = step.walk(Replay(Baseline(), np.inf, Check()))
            real = [each.grad.numpy() for each in manager.attached_tensors() if each.grad is not None]
            assert len(real) == len(ending.gradients) > 0
            agree = [np.allclose(a, b.data, 1e-4, 1e-5) for a, b in zip(real, ending.gradients)]
            assert all(agree[:1] if step.has_erratic_kernel else agree)
            self._tape.end_step()
        monitor.Watch.after_backward = check
        def weight(*shape):
            return mge.Parameter(np.random.uniform(0.1, 0.9, shape).astype("float32"))
        x, m, n, w = weight(2, 4, 6, 6), weight(4, 4), weight(4, 4), weight(2, 2, 2, 3, 3)
        labels, frozen = mge.tensor([0, 1, 2, 1]), M.BatchNorm2d(4)
        frozen.eval()
        layers = [M.BatchNorm2d(4), frozen, M.LayerNorm(6), M.GroupNorm(2, 4), M.Dropout(0.5), M.Conv2d(4, 3, 2),
                  M.ConvTranspose2d(4, 3, 3, 2, 1), M.AdaptiveAvgPool2d(4), M.MaxPool2d(3, 2, 1), M.AvgPool2d(3, 2, 1)]
        def mode(name, count):
            op = mge.core.ops.builtin.Elemwise(mode=name)
            shift = 1 if name == "ACOSH" else 0 if name in ("POW", "LOG", "SQRT") else -0.5
            operands = [m + shift, n[0], mge.tensor(0.2)] if count < 3 else [m, mge.tensor(0.3), mge.tensor(0.6)]
            return mge.core._imperative_rt.core2.apply(op, *operands[:count])[0]
        counts = {name: rule[1:][-1].__code__.co_argcount - 1 for name, rule in elementwise.MODES.items() if rule[1:]}
        formulas = [lambda layer=layer: layer(x) for layer in layers]
        formulas += [lambda name=name: mode(name, counts[name]) for name in counts]
        formulas += [lambda text=text: eval(text) for text in '''
            F.conv2d(x, w, stride=2, padding=2, dilation=2, groups=2); F.conv_transpose2d(x, w, groups=2); m @ n;
            F.matmul(x, x, transpose_a=True); F.matmul(x[..., :4], m, transpose_b=True); m @ n[0]; F.dot(m[0], n[0]);
            F.matinv(m + F.eye(4)); F.softmax(m); F.nn.cross_entropy(m, labels); x.max(1); x.min(); m.prod(0);
            F.var(x, 2); x.transpose(0, 2, 1, 3)[:, 1:3, 0]; m[labels]; m[m > 0.5]; F.where(m > 0.5, m, n);
            F.concat([m, n]); F.stack([m, n]); F.split(m, 2)[1]; F.broadcast_to(m, (2, 4, 4)); m * F.floor(n * 3);
            F.nn.pad(m, ((1, 1), (0, 2))); F.cumsum(m, 0); m * m.detach(); m.to("cpu1"); F.normalize(m, axis=1)
        '''.split(";") for text in [text.strip()]]
        weights = [x, m, n, w, *(each for layer in layers for each in layer.parameters())]
        gm = GradManager().attach(weights)
        for formula in formulas:
            with gm:
                out = formula()
                gm.backward(out, mge.tensor(np.random.uniform(0.5, 1, out.shape), "float32", out.device))
            for each in weights:
                each.grad = None
        draws = 100 * (np.random.randn(64, 1) + 1e-3 * np.random.randn(64, 16))
        gram = (draws.T @ draws).astype("float32")
        assert np.allclose(inversion.stand_in_for_kernel(gram, "cpu"), F.matinv(mge.tensor(gram)).numpy(), 1e-4, 0)
        assert np.isnan(inversion.stand_in_for_kernel(np.ones((3, 3), "float32"), "cpu")).all()
        print(len(seen))
    """)
    assert not (ran.report or {}).get("probe_failure"), ran.report["probe_failure"]["traceback"]
    assert ran.stdout.strip().isdigit() and int(ran.stdout) > 120, ran.stdout + ran.stderr


def test_heal_skips_a_bad_batch_as_if_it_never_came(job):
    source = SCRIPTS / "heal_skips_bad_batch.py"
    ran = job.run(source, "--heal")
    assert assert_healed(ran, "skip")["actions"][0]["steps"] == [3, 7]
    assert last_numbers(ran) == last_numbers(job.unwatched("without the bad batches"))


def test_heal_retries_a_flaky_kernel(job):
    flaky = WRONG_ON_CPU1.replace("in str(inputs[0].device):", "in str(inputs[0].device) and next(calls) % 5 == 4:")
    source = "    calls = iter(range(9999))" + flaky.format(factor="np.inf")
    ran = job.run(source, "--heal")
    assert_healed(ran, "retry")


def test_bad_gradients_at_the_end_of_a_run_are_mentioned(job):
    source = SCRIPTS / "bad_gradients_at_end_run.py"
    ran = job.run(source)
    assert (ran.status, ran.report["status"]) == (0, "healthy")
    assert "Gradients were not finite from step 2 on, and no update used them." in " ".join(ran.stderr.split())


def test_a_loaders_bad_records_are_found_and_left_out(job):
    ran = job.run(SCRIPTS / "loader.py", "--heal")
    assert assert_healed(ran, "without_samples")["steps_redone"] == 1 and "nan" not in ran.stdout
    assert [record["index"] for record in ran.finding["scan"]["records"]] == [43, 200]
    assert job.watched("--remedies", "whynan-out/remedies.json").report["status"] == "healthy"


RIDGE = """
    model = M.Sequential(M.Linear(8, 16), M.Linear(16, 4))
    def loss_of(step, x, y):
        h = model(x)
        inverse = F.matinv(F.matmul(h, h, transpose_a=True) + 0.1 * F.eye(4))  # guilty
        return F.square(F.matmul(h, inverse) - 1).mean() + F.square(h - 1).mean()
"""


def test_a_nan_that_kills_the_step_in_matinv_is_explained_first(job):
    job.write(RIDGE + "    X[19, 2] = np.nan; train(model, loss_of)")
    ran = job.by_default()
    assert (ran.finding["cause"], ran.finding["samples"], ran.report["rescue"]["updates"]) == ("data", [3], 2)
    assert ran.status not in (0, 86) and "pivot value too small" in ran.stderr and "step 2" not in ran.stdout
    assert_healed(job.by_default("--heal"), "without_samples")


def test_a_blow_up_that_kills_the_step_in_matinv_is_divergence(job):
    ran = job.run(RIDGE + "    train(model, loss_of, optimizer=Adam(model.parameters(), 1e10))")
    assert (ran.finding["cause"], ran.finding["step"]) == ("divergence", 1), ran.stderr
    assert "matinv" in ran.finding["symptom"]


@pytest.mark.parametrize("block", ["if True:", "with GradManager().attach(model.parameters()):"])
def test_matinv_is_explained_where_no_backward_pass_follows(job, block):
    source = f"""
    train(model, loss_of, 3)
    X[19, 2] = np.nan
    {block}
        loss = loss_of(0, *batch(2))
    print("survived", loss.item())
    """
    ran = job.write(RIDGE + source).by_default()
    assert (ran.finding["cause"], ran.finding["samples"]) == ("data", [3]), ran.stderr
    assert ran.status != 0 and "survived" not in ran.stdout


def test_a_matrix_just_above_the_kernels_limit_is_left_to_it(job):
    source = "    train(model, lambda *batch: loss_of(*batch) + 1e-7 * F.matinv(F.eye(3) * 1.01e-7).sum())"
    assert_untouched(job, RIDGE + source, 12)


def test_a_long_quiet_replay_says_so_and_names_the_weight(job):
    source = """
    import time
    model, passes = mlp(), []
    class Erratic(Function):
        def forward(self, x):
            return x * 1
        def backward(self, gradient):
            passes.append(None)
            time.sleep(3 * (len(passes) == 5))
            return gradient + 4e28 * (len(passes) == 4)
    extra = model.extra = mge.Parameter(np.zeros(3, "float32"))
    train(model, lambda step, x, y: F.nn.cross_entropy(model(x) + Erratic()(extra), y), 6)
    """
    ran = job.run(source, "--budget", "8")
    (pause,) = [line for line in ran.own_lines if "Checking that step" in line]
    assert "at step 3, the gradient norm jumped" in pause and "the weight extra" in pause, ran.stderr
