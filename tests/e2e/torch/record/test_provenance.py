"""What a model computed many steps ago is not proven to be the data's fault."""

from pathlib import Path

import pytest
from harness import assert_blames

SCRIPTS = Path(__file__).with_name("scripts")

ROLLOUT = """
    policy, scores = mlp(2), {empty}
    train(policy, lambda step, x, y: policy(x).square().mean(), 1)
    {before}
    for row in range(128):
        with torch.no_grad():
            action = torch.tanh(policy(X[row].nan_to_num()) + (20 if row == {saturated} else 0))
            {keep}
    scores = {joined}
    def loss_of(step, x, y):
        return (policy(x).sum(1) * scores[torch.arange(8) + 8 * step]).mean()
    train(policy, loss_of, 16)
"""
SCORE = "-torch.log(1 - action * action).sum()"
LISTED = {"empty": "[]", "keep": f"scores.append({SCORE})", "joined": "torch.stack(scores)"}
WRITTEN = {"empty": "torch.zeros(64, 2)", "keep": f"scores[row // 2][row % 2] = {SCORE}", "joined": "scores.flatten()"}


@pytest.mark.parametrize("store", [LISTED, WRITTEN], ids=["listed", "written"])
def test_an_old_rollouts_infinity_names_the_model(job, store):
    finding = job.run(ROLLOUT.format(before="", saturated=70, **store)).finding
    assert (finding["cause"], finding["confidence"], finding["samples"]) == ("data", "possible", [6])
    named = int(finding["summary"].partition("train.py:")[2].partition(",")[0])
    assert "policy(X" in (job.folder / "train.py").read_text().splitlines()[named - 1]


def test_the_model_is_named_through_the_distribution_that_it_was_sampled_from(job):
    sampled = "torch.tanh(torch.distributions.Independent(torch.distributions.Normal(policy("
    source = ROLLOUT.replace("torch.tanh(policy(", sampled).replace("else 0))", "else 0), 0.1), 1).sample())")
    finding = job.run(source.format(before="", saturated=70, **LISTED)).finding
    assert (finding["cause"], finding["confidence"], finding["samples"]) == ("data", "possible", [6])
    assert "train.py:" in finding["summary"]


def test_bad_data_beside_a_rollout_is_still_proven(job):
    finding = job.run(ROLLOUT.format(before="X[70, 2] = math.nan", saturated=-1, **LISTED)).finding
    assert (finding["cause"], finding["confidence"], finding["samples"]) == ("data", "proven", [6])


def test_a_singularity_on_a_models_old_output_is_no_degenerate_sample(job):
    ran = job.run(SCRIPTS / "singularity_on_models_old_output.py")
    assert_blames(ran, "math", "div", step=8, confidence="possible")


def test_a_buffer_that_a_model_filled_can_still_be_swapped(job):
    ran = job.run(SCRIPTS / "buffer_model_filled_can_still.py")
    assert (ran.status, ran.report["status"]) == (0, "healthy"), ran.stderr


def test_class_centres_that_the_last_batch_spoiled_are_not_laid_on_a_sample_of_this_one(job):
    ran = job.run(SCRIPTS / "class_centres_last_batch_spoiled.py")
    assert_blames(ran, "math", "div", samples=None)


def test_work_that_cannot_be_repeated_is_named(job):
    finding = job.run(SCRIPTS / "work_cannot_be_repeated_named.py").finding
    assert finding["cause"] == "unknown"
    assert finding["summary"].endswith(f"by way of train.py:{finding['line'] - 1}.")
