"""The oldest PyTorch 2. WHYNAN_TEST_TORCH names an interpreter with another release to try instead."""

import json
import math
import os
import sysconfig
from functools import partial
from pathlib import Path

import pytest
from harness import TESTS, Job, assert_blames, assert_healed, assert_untouched, environment_python

from e2e.torch.detect import test_harm, test_readings
from e2e.torch.diagnose import test_causes, test_custom_kernels, test_devices, test_random_draws
from e2e.torch.distributed import test_ranks
from e2e.torch.heal import test_heal
from e2e.torch.record import test_computed_weights, test_dataloader, test_memory, test_training_styles

SCRIPTS = Path(__file__).with_name("scripts")

pytestmark = pytest.mark.old

# bfloat16 rounds the sigmoid to 1.
SATURATES = SCRIPTS / "saturates.py"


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
        test_dataloader.test_a_data_set_spoiled_before_training,
        test_dataloader.test_a_data_set_that_dies_of_its_own_nan,
        test_causes.test_fully_masked_row_inside_a_library_layer,
        test_causes.test_data_set_spoiled_by_its_preparation_names_that_line,
        test_causes.test_empty_sample_among_labels_selected_by_a_mask,
        test_causes.test_divergence_blames_the_update_and_tries_a_lower_rate,
        test_causes.test_checkpoint_with_bad_optimizer_state,
        test_random_draws.test_a_table_that_was_built_with_an_infinity_is_no_fault_of_the_sample_that_reads_it,
        test_computed_weights.test_a_frozen_weight_that_is_lent_to_a_module_is_no_data,
        test_computed_weights.test_the_second_derivative_of_abs_is_traced,
        test_harm.test_subclasses_and_the_users_modes_see_the_same_calls,
        test_memory.test_a_slice_of_a_large_data_set_is_traced,
        test_memory.test_a_frozen_model_that_cannot_be_run_again_is_not_taken_for_data_either,
        test_ranks.test_bad_sample_is_blamed_on_its_rank_and_every_rank_leaves_evidence,
        test_heal.test_ranks_redo_together,
        test_readings.test_the_last_value_of_a_large_gradient_is_read,
    ],
    ids=lambda check: check.__name__,
)
def test_same_verdict_as_on_the_newest(job, check):
    check(job)


def test_a_gradient_is_followed_through_a_kernel_that_is_not_pytorchs(job):
    test_custom_kernels.test_a_bad_gradient_is_followed_back_through(job, partial(test_custom_kernels.script, "cpu"))


@pytest.mark.parametrize("style", ["manual update", "loss left on an attribute"])
def test_backward_op_is_given_its_forward_line(job, style):
    ran = job.run(test_training_styles.script(style, bad_from=5))
    assert_blames(ran, "math", "sqrt", phase="backward")


def test_healthy_run_is_untouched(job):
    source = SCRIPTS / "healthy_run_untouched.py"
    assert_untouched(job, source, steps=6)


def test_overflow_under_autocast_is_precision_and_is_healed(job):
    assert_blames(job.run(SATURATES), "precision", step=3)
    ran = job.watched("--heal")
    assert_healed(ran, "widen")
    assert [math.isfinite(float(line.split()[-1])) for line in ran.stdout.splitlines()] == [True] * 6


def test_fix_reaches_an_op_inside_a_function_of_torch(job):
    source = SCRIPTS / "fix_reaches_op_inside_function.py"
    assert_blames(job.run(source), "math", step=2)


def test_wrong_compiler_is_backend(compiling_job):
    test_devices.test_wrong_compiler_is_backend(compiling_job)


def test_updates_stay_watched_when_the_compiler_starts_after_the_optimizer(compiling_job):
    source = SCRIPTS / "updates_stay_watched_when_compiler.py"
    assert_blames(compiling_job.run(source), "math", phase="update", weights_hit=True)


def test_private_mechanisms_that_only_an_accelerator_or_a_custom_function_reaches(job):
    source = f"""
        sys.path.append({str(TESTS.parent / "src")!r})
        from whynan.probe.torch.base import compat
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
    ran = job.run(SCRIPTS / "capsule_replays.py")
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
            members = {{**vars(torch.Tensor), "__slotnames__": None}}  # a cache that any copy or pickle fills
            return [torch.autograd.Variable._execution_engine, members, optimizer.step.__wrapped__]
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
