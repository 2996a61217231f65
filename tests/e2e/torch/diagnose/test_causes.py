"""Each cause, planted in several ways."""

from pathlib import Path

import pytest
from harness import assert_blames

SCRIPTS = Path(__file__).with_name("scripts")

SINGULAR_LOSSES = {
    "sqrt": "(out * gate).square().sum(1).sqrt().mean()",
    "acos": "torch.acos((out.tanh() * gate + 1 - gate).clamp(-1, 1)).mean()",
    "log": "torch.log(out.abs() * gate).mean()",
    "div": "(out / (out * gate).norm(dim=1, keepdim=True)).mean()",
    "pow": "((out * gate).abs() ** 0.3).mean()",
    "rsqrt": "(out * gate).square().mean(1).rsqrt().mean()",
}


@pytest.mark.parametrize("op", SINGULAR_LOSSES)
def test_singularity_is_math_even_though_dropping_the_sample_hides_it(job, op):
    ran = job.run(f"""
        model = mlp()
        def loss_of(step, x, y):
            gate = torch.ones(8, 1)
            gate[2] = step != 5
            out = model(x)
            return {SINGULAR_LOSSES[op]}  # guilty
        train(model, loss_of)
    """)
    assert_blames(ran, "math", op, step=5, weights_hit=False)
    assert ran.stdout.count("step") == 5


def test_fix_is_an_edit_of_the_users_line_that_really_cures_the_run(job):
    source = """
        model = mlp()
        def loss_of(step, x, y):
            other = x.clone() if step == 3 else x.roll(1, 0)
            return torch.sqrt((model(x) - model(other)).square().sum(1)).mean()  # guilty
        train(model, loss_of)
    """
    finding = job.run(source).finding
    assert (finding["phase"], finding["confidence"]) == ("backward", "proven")
    assert job.run(source.replace(finding["source"], finding["fixes"][0]["code"])).report["status"] == "healthy"


def test_origin_is_not_the_innocent_mask_that_came_first(job):
    ran = job.run(SCRIPTS / "origin_not_innocent_mask_came.py")
    assert_blames(ran, "math", "log", step=4, module="attention")


def test_fully_masked_row_inside_a_library_layer(job):
    ran = job.run(SCRIPTS / "fully_masked_row_inside_library.py")
    assert_blames(ran, "data", "softmax", samples=[6])
    assert any("finite number" in fix for fix in ran.working_fixes)


def test_masked_nan_label_that_leaks_through_a_product(job):
    ran = job.run(SCRIPTS / "masked_nan_label_leaks_through.py")
    assert_blames(ran, "data", samples=[3], phase="input", confidence="proven")


def test_nan_planted_in_the_data_set_long_before_it_is_drawn(job):
    ran = job.run(SCRIPTS / "nan_planted_in_data_set.py")
    assert_blames(ran, "data", samples=[5], step=9)


def test_data_set_spoiled_by_its_preparation_names_that_line(job):
    ran = job.run("""
        X[8 * 9 + 1] = 0
        X = X / X.norm(dim=1, keepdim=True)  # guilty
        model = mlp()
        train(model, lambda step, x, y: F.cross_entropy(model(x), y))
    """)
    assert_blames(ran, "data", "div", samples=[1], step=9)


def test_sequences_that_come_time_first(job):
    ran = job.run(SCRIPTS / "sequences_come_time_first.py")
    assert_blames(ran, "data", samples=[6])


def test_sentinel_value_is_data_although_float64_survives_it(job):
    ran = job.run(SCRIPTS / "sentinel_value_data_although_float64.py")
    assert_blames(ran, "data", samples=[4])


def test_every_label_ignored(job):
    ran = job.run(SCRIPTS / "every_label_ignored.py")
    assert_blames(ran, "data", step=5)


def test_empty_sample_among_labels_selected_by_a_mask(job):
    ran = job.run(SCRIPTS / "empty_sample_among_labels_selected.py")
    assert_blames(ran, "data", "div", samples=[1])


def test_a_number_divided_by_a_tensor_is_guarded(job):
    ran = job.run(SCRIPTS / "number_divided_by_tensor_guarded.py")
    assert_blames(ran, "math", "reciprocal")
    assert "(2 / model(x).relu().clamp(min=1e-8)).log()" in ran.working_fixes[0]


def test_a_guard_that_cannot_reach_its_op_is_not_called_tried(job):
    ran = job.run(SCRIPTS / "guard_cannot_reach_op.py")
    assert_blames(ran, "math", "log", fix=False)
    assert [fix["tried"] for fix in ran.finding["fixes"]] == [False]


def test_logdet_of_a_negative_determinant(job):
    ran = job.run(SCRIPTS / "logdet_negative_determinant.py")
    assert_blames(ran, "math", "logdet", fix=False, step=3)
    assert "determinant is negative" in ran.finding["summary"] and "slogdet" in ran.stderr


def test_impossible_ctc_target(job):
    ran = job.run(SCRIPTS / "impossible_ctc_target.py")
    assert_blames(ran, "data", "ctc_loss", samples=[5])


def test_float16_overflow_names_the_layer_and_widens_only_it(job):
    ran = job.run(SCRIPTS / "float16_overflow_names_layer.py")
    assert_blames(ran, "precision", "addmm", module="2", confidence="proven")
    assert ran.outcomes["float32"] == "finite"
    assert any("bfloat16" in fix for fix in ran.working_fixes)


def test_epsilon_that_underflows_in_half_weights(job):
    ran = job.run(SCRIPTS / "epsilon_underflows_in_half_weights.py")
    assert_blames(ran, "precision", "rsqrt", step=2)


def test_hand_written_softmax(job):
    ran = job.run(SCRIPTS / "hand_written_softmax.py")
    assert_blames(ran, "precision", "exp", step=7)


def test_adam_on_half_weights_leaves_a_finite_checkpoint(job):
    ran = job.run(SCRIPTS / "adam_on_half_weights_leaves.py")
    assert_blames(ran, "precision", "addcdiv", phase="update", weights_hit=True)
    assert "eps=1e-4" in ran.working_fixes[0]
    assert ran.stdout == "True\n"


def test_divergence_blames_the_update_and_tries_a_lower_rate(job):
    ran = job.run(SCRIPTS / "divergence_blames_update_and_tries.py")
    assert_blames(ran, "divergence")
    assert "mse_loss" in ran.finding["surfaced"]["source"]


def test_divergence_of_plain_tensors_updated_by_hand(job):
    ran = job.run(SCRIPTS / "divergence_plain_tensors_updated.py")
    assert_blames(ran, "divergence", fix=False)


def test_hand_written_update_without_epsilon_is_caught_at_the_save(job):
    ran = job.run(SCRIPTS / "hand_written_update_without_epsilon.py")
    assert_blames(ran, "math", "div", phase="update")
    assert not (job.folder / "model.pt").exists()


def test_gradient_spoiled_between_backward_and_the_update(job):
    ran = job.run(SCRIPTS / "gradient_spoiled_between_backward.py")
    assert_blames(ran, "math", "div", phase="update", step=3, weights_hit=True)


def test_checkpoint_with_a_bad_weight(job):
    ran = job.run(SCRIPTS / "checkpoint_with_bad_weight.py")
    assert_blames(ran, "state", phase="init", tensor="2.weight", confidence="proven")


UNINITIALISED_WEIGHT = """
    model = mlp()
    model[0].weight = nn.Parameter(torch.empty(16, 8))  # guilty
    leftovers = model[0].weight.detach().numpy()  # PyTorch sees no write
    leftovers[:] = 1e-41
    leftovers[3, 2] = {garbage}
    train(model, lambda step, x, y: {loss}, optimizer=torch.optim.SGD(model.parameters(), 1e-3))
"""


@pytest.mark.parametrize(("garbage", "step", "confidence"), [(3e30, 0, "likely"), (-2e15, 1, "possible")])
def test_uninitialised_weight_that_happens_to_be_finite(job, garbage, step, confidence):
    ran = job.run(UNINITIALISED_WEIGHT.format(garbage=garbage, loss="model(x).square().mean()"))
    fields = {"step": step, "confidence": confidence, "tensor": "0.weight", "phase": "init", "weights_hit": False}
    assert_blames(ran, "state", "empty", fix=not step, **fields)
    assert "0.weight ordinary values" in ran.finding["fixes"][0]["summary"]


def test_a_huge_weight_is_not_blamed_for_another_fault(job):
    source = UNINITIALISED_WEIGHT.format(garbage=3e20, loss="(model(x).tanh() - 2).log().mean()")
    assert (job.run(source).finding["cause"], job.report()["finding"]["op"]) == ("math", "log")


def test_checkpoint_with_bad_optimizer_state(job):
    ran = job.run(SCRIPTS / "checkpoint_with_bad_optimizer_state.py")
    assert_blames(ran, "state")
    assert "optimizer state" in ran.finding["summary"]


def test_uninitialised_scratch_memory(job):
    ran = job.run(SCRIPTS / "uninitialised_scratch_memory.py")
    assert_blames(ran, "state", "empty")


def test_spoiled_buffer_is_traced_to_its_step_once_evaluation_reads_it(job):
    ran = job.run(SCRIPTS / "spoiled_buffer_traced_to_step.py")
    assert_blames(ran, "state", "std", spoiled_at_step=4)


def test_running_statistics_spoiled_outside_training(job):
    ran = job.run(SCRIPTS / "running_statistics_spoiled_outside_training.py")
    assert_blames(ran, "state", step=3)
    assert ran.finding["tensor"].startswith("0.running_")


def test_frozen_teacher_is_traced_and_not_taken_for_data(job):
    ran = job.run(SCRIPTS / "frozen_teacher_traced.py")
    assert_blames(ran, "precision", module="teacher.1")


def test_entropy_of_a_masked_policy_is_math_though_few_rows_are_masked(job):
    ran = job.run(SCRIPTS / "entropy_masked_policy_math_though.py")
    assert_blames(ran, "math", "mul")


def test_negative_running_variance(job):
    ran = job.run(SCRIPTS / "negative_running_variance.py")
    assert_blames(ran, "state")


def test_weights_thrown_far_by_the_first_update_are_divergence(job):
    ran = job.run(SCRIPTS / "weights_thrown_far_by_first.py")
    assert_blames(ran, "divergence", step=1)
