"""The oldest PyTorch 2. WHYNAN_TEST_TORCH names an interpreter with another release to try instead."""

import json
import math
import os
import sysconfig
from functools import partial

import pytest
import test_causes
import test_chance
import test_computed_weights
import test_devices
import test_harm
import test_heal
import test_leeway
import test_loaders
import test_memory
import test_ranks
import test_raw_kernels
import test_readings
import test_training_styles
from harness import TESTS, Job, assert_blames, assert_healed, assert_untouched, environment_python

pytestmark = pytest.mark.old

# bfloat16 rounds the sigmoid to 1.
SATURATES = """
    model = mlp()
    def loss_of(step, x, y):
        with torch.autocast("cpu", torch.bfloat16):
            out = model(x)
            surprise = -(1 - (out + 8 * (step >= 3)).sigmoid()).log()  # guilty
        return surprise.float().mean()
    train(model, loss_of, 6)
"""


@pytest.fixture(scope="module")
def python():
    return os.environ.get("WHYNAN_TEST_TORCH") or environment_python("torch2.0")


class CompilingJob(Job):
    """Starts a real interpreter, so that the compiler is loaded after the probe."""

    @property
    def python(self):
        return self._warm_python()


@pytest.fixture
def job(tmp_path, warm_python, python):
    return Job(tmp_path, lambda: warm_python(python, ("torch",)) if warm_python else [python])


@pytest.fixture
def compiling_job(tmp_path, python):
    return CompilingJob(tmp_path, lambda: [python])


@pytest.mark.parametrize(
    "check",
    [
        test_loaders.test_a_data_set_spoiled_before_training,
        test_loaders.test_a_data_set_that_dies_of_its_own_nan,
        test_causes.test_fully_masked_row_inside_a_library_layer,
        test_causes.test_data_set_spoiled_by_its_preparation_names_that_line,
        test_causes.test_empty_sample_among_labels_selected_by_a_mask,
        test_causes.test_divergence_blames_the_update_and_tries_a_lower_rate,
        test_causes.test_checkpoint_with_bad_optimizer_state,
        test_chance.test_a_table_that_was_built_with_an_infinity_is_no_fault_of_the_sample_that_reads_it,
        test_computed_weights.test_a_frozen_weight_that_is_lent_to_a_module_is_no_data,
        test_computed_weights.test_the_second_derivative_of_abs_is_traced,
        test_harm.test_subclasses_and_the_users_modes_see_the_same_calls,
        test_memory.test_a_slice_of_a_large_data_set_is_traced,
        test_memory.test_a_frozen_model_that_cannot_be_run_again_is_not_taken_for_data_either,
        test_ranks.test_bad_sample_is_blamed_on_its_rank_and_every_rank_leaves_evidence,
        test_heal.test_ranks_redo_together,
        test_readings.test_the_last_value_of_a_large_gradient_is_read,
        test_readings.test_mkl_is_found_where_pytorch_has_it,
    ],
    ids=lambda check: check.__name__,
)
def test_same_verdict_as_on_the_newest(job, check):
    check(job)


def test_safe_updates_go_unread_unless_a_hook_may_change_them(job):
    test_leeway.test_small_steps_are_read_only_now_and_then(job, "")
    hook = "optimizer.register_step_post_hook(lambda *_: None)"
    assert test_leeway.steps_read(job, hook) == list(range(20))


def test_a_gradient_is_followed_through_a_kernel_that_is_not_pytorchs(job):
    test_raw_kernels.test_a_bad_gradient_is_followed_back_through(job, partial(test_raw_kernels.script, "cpu"))


@pytest.mark.parametrize("style", ["manual update", "loss left on an attribute"])
def test_backward_op_is_given_its_forward_line(job, style):
    ran = job.run(test_training_styles.script(style, bad_from=5))
    assert_blames(ran, "math", "sqrt", phase="backward")


def test_healthy_run_is_untouched(job):
    source = """
        class Tagged(torch.Tensor):
            pass
        model = nn.Sequential(nn.BatchNorm1d(8), nn.Dropout(0.1), mlp())
        def loss_of(step, x, y):
            with torch.autocast("cpu", torch.bfloat16):
                return F.cross_entropy(model(x)[y > 0], y[y > 0])
        torch.set_default_device("cpu")
        train(model, loss_of, 3)
        torch.set_default_device(None)
        train(model, loss_of, 3)
        print(torch.tensor([X[0, 0], X[1][1], X.as_subclass(Tagged)[2, 2], nn.Parameter(X[3, 3])]))
    """
    assert_untouched(job, source, steps=6)


def test_overflow_under_autocast_is_precision_and_is_healed(job):
    assert_blames(job.run(SATURATES), "precision", step=3)
    ran = job.watched("--heal")
    assert_healed(ran, "widen")
    assert [math.isfinite(float(line.split()[-1])) for line in ran.stdout.splitlines()] == [True] * 6


def test_fix_reaches_an_op_inside_a_function_of_torch(job):
    source = """
        model = mlp()
        def loss_of(step, x, y):
            return F.normalize(model(x) * (step != 2), eps=0).mean()  # guilty
        train(model, loss_of)
    """
    assert_blames(job.run(source), "math", step=2)


def test_wrong_compiler_is_backend(compiling_job):
    test_devices.test_wrong_compiler_is_backend(compiling_job)


def test_updates_stay_watched_when_the_compiler_starts_after_the_optimizer(compiling_job):
    source = """
        model = mlp()
        model[0].weight.register_hook(torch.zeros_like)
        optimizer = torch.optim.Adam(model.parameters(), eps=0)
        compiled = torch.compile(model, backend="eager")
        F.cross_entropy(compiled(X), Y).backward()
        optimizer.step()  # guilty
    """
    assert_blames(compiling_job.run(source), "math", phase="update", weights_hit=True)


def test_private_mechanisms_that_only_an_accelerator_or_a_custom_function_reaches(job):
    source = f"""
        sys.path.append({str(TESTS.parent / "src")!r})
        from whynan.probe.torch import compat
        class Same(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x.clone())
        first = X.requires_grad_() * 2
        second = Same.apply(first)
        print(compat.node_number(second.grad_fn) - compat.node_number(first.grad_fn))
        _, library = compat.replace_kernel(torch.ops.aten.sin.default, "cpu", lambda keys, x: x + 1)
        print(torch.zeros(()).sin().item())
        with compat.attention_switches()["math"].apply():
            print(torch.backends.cuda.math_sdp_enabled(), torch.backends.cuda.flash_sdp_enabled())
        cuda = compat.autocast_switch("cuda")
        cuda.set_enabled(True)
        print(torch.is_autocast_enabled(), cuda.dtype())
    """
    ran = job.write(source).unwatched()
    assert ran.stdout.splitlines() == ["1", "1.0", "True False", "True torch.float16"], ran.stderr


def test_capsule_replays(job, python):
    ran = job.run("""
        model = nn.Sequential(nn.BatchNorm1d(8), nn.Dropout(0.1), mlp())
        train(model, lambda step, x, y: model(x)[y > 0].log().mean())
    """)
    replayed = job.whynan("replay", ran.finding["capsule"]["path"], "--json", "--python", python)
    here = json.loads(replayed.stdout)["here"]
    assert (replayed.status, here["op"]["cpu_sound"], here["step"]["device"]["sound"]) == (86, False, False)


def test_watch_in_a_program_leaves_nothing_behind(job):
    source = f"""
        sys.path += {[str(TESTS.parent / "src"), sysconfig.get_path("purelib")]}  # whynan, and its libraries
        import whynan
        model = mlp()
        optimizer = torch.optim.Adam(model.parameters())
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 10)
        def hooks():
            return [torch.autograd.Variable._execution_engine, dict(vars(torch.Tensor)), optimizer.step.__wrapped__]
        before = hooks()
        try:
            with whynan.watch():
                train(model, lambda step, x, y: (model(x) * (step != 3)).square().sum().sqrt(), 6, optimizer)
        except whynan.NonFiniteError as error:
            print(error.finding["cause"], error.finding["step"], error.finding["weights_hit"])
        print(hooks() == before, torch.tensor([Y[0] * 0]))
    """
    ran = job.write(source).unwatched()
    assert ran.stdout.splitlines()[-2:] == ["math 3 False", "True tensor([0])"], ran.stderr


def test_burn_passes_the_cpu(job, python):
    ran = job.whynan("burn", "--minutes", "0.005", "--python", python)
    (path,) = job.folder.glob("whynan-out/runs/*/burn.json")
    outcomes = [check["outcome"] for check in json.loads(path.read_text())["checks"] if check["dtype"] == "float32"]
    assert (ran.status, set(outcomes)) == (0, {"sound"}), ran.stdout + ran.stderr
