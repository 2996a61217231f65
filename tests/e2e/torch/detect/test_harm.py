"""Which NaN is harmful, and which is none of whynan's business."""

from pathlib import Path

import pytest
from harness import assert_blames, assert_untouched

SCRIPTS = Path(__file__).with_name("scripts")

HARMLESS = {
    "masks in buffers, weights and logits": SCRIPTS / "harmless_masks_in_buffers_weights.py",
    "a nested buffer": SCRIPTS / "harmless_nested_buffer.py",
    "masked labels and a metric of nothing": SCRIPTS / "harmless_masked_labels_and_metric.py",
    "a scaler's skips, with state that a replay would disturb": SCRIPTS / "harmless_scaler_s_skips.py",
    "a loss scale managed by hand": SCRIPTS / "harmless_loss_scale_managed.py",
    "gradients that the script cleans": SCRIPTS / "harmless_gradients_script_cleans.py",
    "an input whose own gradient is NaN": SCRIPTS / "harmless_input_whose_own_gradient.py",
    "views of weights written without gradients": SCRIPTS / "harmless_views_weights_written_without.py",
    "huge finite gradients": SCRIPTS / "harmless_huge_finite_gradients.py",
    "sparse, complex and lazy weights": SCRIPTS / "harmless_sparse_complex_and_lazy.py",
    "the user's modes, scripting, tracing, export and vmap": SCRIPTS / "harmless_user_s_modes_scripting.py",
    "a subclass of ScriptModule": SCRIPTS / "harmless_subclass_scriptmodule.py",
    "the Transformer's fast path": SCRIPTS / "harmless_transformer_s_fast_path.py",
}


@pytest.mark.parametrize("what", HARMLESS)
def test_no_alarm_and_no_change(job, what):
    assert_untouched(job, HARMLESS[what])


@pytest.mark.parametrize("line", ["X[:1].std(0)", "F.mse_loss(X, X[0])", "F.softmax(X)"])
def test_warning_names_the_users_line(job, line):
    ran = job.run(f"    for _ in range(3): {line}\n    {line}")
    unwatched = job.unwatched().stderr
    assert ran.stderr.startswith(unwatched)
    assert ran.stderr.count("train.py:") == unwatched.count("train.py:") > 0


@pytest.mark.parametrize(
    "line", ["F.cross_entropy(X, X[0])", "with torch.device('cpu'): F.cross_entropy(X, X[0])", "X.sum().backward()"]
)
def test_traceback_shows_no_probe(cold_job, line):
    ran = cold_job.run(f"    {line}")
    assert "Traceback" in ran.stderr
    assert ran.stderr.startswith(cold_job.unwatched().stderr)


def test_subclasses_and_the_users_modes_see_the_same_calls(job):
    source = SCRIPTS / "subclasses_and_users_modes_see.py"
    assert_untouched(job, source)


@pytest.mark.slow
def test_compiler_sees_no_extra_graph_or_break(job):
    source = SCRIPTS / "compiler_sees_no_extra_graph.py"
    assert_untouched(job, source, steps=12)


DEATHS = {
    "assert": "loss = out.mean(); assert not loss.isnan()",
    "exit": "loss = out.mean(); math.isfinite(loss.item()) or sys.exit(1)",
    "argument check": "loss = -torch.distributions.Categorical(logits=out).log_prob(y).mean()",
    "kernel check": "loss = F.binary_cross_entropy(out.sigmoid(), torch.ones(8, 3))",
    "assert on boxes": "assert (out + 1 >= out).all(); loss = out.mean()",
    "anomaly mode": "torch.autograd.set_detect_anomaly(True); loss = out.nan_to_num().mean()",
}


@pytest.mark.parametrize("bad_step", [0, 3])
@pytest.mark.parametrize("death", DEATHS)
def test_nan_is_explained_when_the_script_dies_of_it_first(job, death, bad_step):
    ran = job.run(f"""
        model = mlp()
        def loss_of(step, x, y):
            out = torch.log(model(x).sigmoid() - int(step == {bad_step}))  # guilty
            out = out * out
            {DEATHS[death]}
            return loss
        train(model, loss_of)
    """)
    assert_blames(ran, "math", "log", fix=False, step=bad_step)


def test_death_inside_the_model(job):
    ran = job.run(SCRIPTS / "death_inside_model.py")
    assert_blames(ran, "math", "sqrt", step=4)


@pytest.mark.parametrize("failure", ["{}['information']", "assert len(labels) == 99", "model(x[:, :2])", "x.view(7)"])
def test_other_exceptions_pass_untouched_even_beside_nan(job, failure):
    ran = job.run(f"""
        model = mlp()
        def loss_of(step, x, y):
            labels = x * math.nan
            if step == 2:
                {failure}
            return F.cross_entropy(model(x), y)
        train(model, loss_of)
    """)
    assert (ran.status, ran.report["finding"], ran.report["steps_watched"]) == (1, None, 2)
    assert ran.stderr.startswith(job.unwatched().stderr)


def test_bad_loss_that_the_script_skips_is_still_a_finding(job):
    ran = job.run(SCRIPTS / "bad_loss_script_skips_still.py")
    assert_blames(ran, "data", step=3, samples=[1], weights_hit=False)


def test_no_stop_reports_once_counts_the_rest_and_changes_nothing(job):
    source = SCRIPTS / "no_stop_reports_once_counts.py"
    ran = job.run(source, "--no-stop")
    assert (ran.status, ran.finding["step"], ran.report["bad_steps"]) == (86, 1, [1, 5, 9])
    assert ran.stdout == job.unwatched().stdout
    assert ran.stderr.count("cause:") == 1
    assert "3 of 12 steps were bad" in ran.own_lines[-1]


def test_bad_gradients_at_the_end_of_a_run_are_mentioned(job):
    source = SCRIPTS / "bad_gradients_at_end_run.py"
    ran = job.run(source)
    assert (ran.status, ran.report["status"]) == (0, "healthy")
    assert "Gradients were not finite from step 2 on, and no update used them." in " ".join(ran.stderr.split())


@pytest.mark.parametrize(
    "work",
    [
        "with FakeTensorMode(): fake = mlp(); o = torch.optim.Adam(fake.parameters()); gradients(fake, torch.ones(8))",
        "print(make_fx(lambda x: gradients(model, x))(X).code)",
        "print(make_fx(lambda x: x[torch.randperm(x.shape[0])].sin(), tracing_mode='symbolic')(X).code)",
        "print(torch.autograd.grad(model(X[0]), model[0].bias, torch.eye(3), is_grads_batched=True))",
    ],
    ids=["fake", "traced", "symbolic", "a Jacobian"],
)
def test_a_dry_run_is_no_step_and_its_graph_gains_nothing(job, work):
    source = f"""
        from torch._subclasses import FakeTensorMode
        from torch.fx.experimental.proxy_tensor import make_fx
        model = mlp()
        def gradients(model, x):
            return torch.autograd.grad(model(x).sum(), list(model.parameters()))
        for _ in range(2):
            {work}
            train(model, lambda step, x, y: F.cross_entropy(model(x), y), 3)
    """
    assert_untouched(job, source, steps=6)
