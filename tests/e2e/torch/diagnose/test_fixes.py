"""The first fix is something to apply, and one that is called tried does cure the run."""

import math
import subprocess

import pytest
from harness import assert_blames, assert_untouched


def patched(job, ran):
    """The script unwatched, after the command that whynan printed."""
    assert ran.report["apply"] == "git apply whynan-out/fix.patch" and ran.report["apply"] in ran.stderr, ran.stderr
    subprocess.run(ran.report["apply"].split(), cwd=job.folder, check=True)
    again = job.unwatched()
    losses = [float(line.split()[-1]) for line in again.stdout.splitlines()]
    assert again.status == 0 and len(losses) >= 12 and all(abs(loss) < 1e3 for loss in losses), (
        again.stdout + again.stderr
    )
    return ran.finding["fixes"][0]


FAULTS = {
    "softplus": (
        "train(model, lambda step, x, y: torch.log(torch.exp(model(x) + 30 * step) + 1).mean())",
        "F.softplus(model(x) + 30 * step)",
    ),
    "logsumexp": (
        "train(model, lambda step, x, y: (model(x) + 30 * step).exp().sum(1).log().mean())",
        "torch.logsumexp(model(x) + 30 * step, 1)",
    ),
    "several lines": (
        "def spread(h):\n    return (\n        h - h[:1]\n    ).square().sum(1).sqrt()\n"
        "train(model, lambda step, x, y: spread(model(x)).mean())",
        ").square().sum(1).clamp(min=1e-8).sqrt()",
    ),
    "isolated node": (
        "def loss_of(step, x, y):\n    degree = torch.arange(8.0) + (step < 3)\n"
        "    return (model(x) * degree.pow(-0.5)[:, None]).square().mean()\ntrain(model, loss_of)",
        "degree.masked_fill(degree == 0, torch.inf).pow(-0.5)",
    ),
    "bfloat16": (
        "def loss_of(step, x, y):\n    with torch.autocast('cpu', dtype=torch.float16):\n"
        "        return F.cross_entropy(F.layer_norm(model(x * 3e4 * (step + 1)).float(), [3]), y)\n"
        "train(model, loss_of)",
        "dtype=torch.bfloat16",
    ),
    "unscaled inputs": (
        "raw = X * 900\ntrain(model, lambda step, x, y: model(raw[:64]).exp().mean())",
        "raw = (raw - raw.mean(0))",
    ),
    "hand-written rate": (
        "step_lr = 2.0\nfor step in range(99):\n    loss = (model(X) - 3 * X[:, :3]).square().mean()\n"
        "    loss.backward()\n    for w in model.parameters():\n        w.data -= step_lr * w.grad\n"
        "        w.grad = None\n    print(loss.item())",
        "step_lr = 0.2",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_patch_cures(job, fault):
    source, edit = FAULTS[fault]
    fix = patched(job, job.run(f"model = mlp()\n{source}\n"))
    assert edit in fix["code"] and fix["verified"] == (fault != "hand-written rate")


def test_a_clamp_that_leaves_an_absurd_loss_is_not_called_a_cure(job):
    ran = job.run("""
        model = mlp()
        train(model, lambda step, x, y: (model(x).square() + 1).mean() / torch.tensor(float(step != 3)))
    """)
    (clamp,) = (fix for fix in ran.finding["fixes"] if "clamp" in (fix["code"] or ""))
    assert (clamp["tried"], clamp["verified"]) == (True, False) and "is usual" in clamp["detail"]


def test_healing_takes_no_absurd_step_in_float64(job):
    ran = job.run(
        "model = mlp()\ntrain(model, lambda step, x, y: (model(x) + 400 * (step == 5)).exp().mean())", "--heal"
    )
    assert ran.outcomes["float64"] == "nonfinite" and ran.finding["cause"] != "precision"
    assert "widen" not in [action["action"] for action in ran.report["heal"]["actions"]]


def test_a_script_that_clips_is_not_told_to(job):
    ran = job.run("""
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 50.0)
        for step in range(99):
            optimizer.zero_grad()
            (model(X) - X[:, :3]).square().mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1e30)
            optimizer.step()
    """)
    assert ran.finding["cause"] == "divergence" and not any("Clip" in fix["summary"] for fix in ran.finding["fixes"])


def test_trying_a_fix_leaves_a_graph_that_awaits_its_backward_pass_alone(job):
    source = """
        model = mlp()
        def loss_of(step, x, y):
            loss = (model(x).square() + 1 - 9 * (step == 4)).log().mean()
            print(loss.item())
            return loss
        train(model, loss_of)
    """
    assert job.write(source).by_default().stdout == job.unwatched().stdout


EVALUATION = """
    from torch.utils.data import DataLoader, TensorDataset
    model, held_out = mlp(), X.numpy().copy()
    held_out[77, 1] = math.nan
    train(model, lambda step, x, y: F.cross_entropy(model(x), y))
    model.eval()
    with torch.no_grad():
        total = sum({loss} for x, y in DataLoader(TensorDataset(torch.from_numpy(held_out), Y), 16))
    print(f"val {{total:.3f}}")
"""


def test_nan_in_evaluation_alone_is_a_finding_that_stops_nothing(job):
    ran = job.write(EVALUATION.format(loss="F.cross_entropy(model(x), y)")).by_default()
    found = ran.finding
    assert (ran.status, ran.report["status"], found["cause"], found["phase"]) == (0, "nonfinite", "data", "evaluation")
    assert found["records"][0]["index"] == 77 and ran.stdout == job.unwatched().stdout
    again = job.by_default("--remedies", "whynan-out/remedies.json")
    assert (again.report["status"], len(again.own_lines)) == ("healthy", 1) and math.isfinite(
        float(again.stdout.split()[-1])
    )


def test_nan_that_evaluation_masks_is_none(job):
    assert_untouched(job, EVALUATION.format(loss="model(x).nanmean()"))


def test_an_averaged_copy_that_is_saved_with_inf(job):
    ran = job.run(
        """
        import copy
        model = mlp()
        average = copy.deepcopy(model).half().requires_grad_(False)
        train(model, lambda step, x, y: F.cross_entropy(model(x), y))
        average[2].bias.add_(7e4)  # guilty
        torch.save({"average": average.state_dict()}, "model.pt")
    """,
        "--no-stop",
    )
    assert_blames(ran, "state", fix=False, rule="state.saved-copy", weights_hit=False)


def test_a_negative_scale_that_kills_the_script(job):
    ran = job.write("""
        model = mlp()
        def loss_of(step, x, y):
            return -torch.distributions.Normal(model(x), torch.tensor(2.5 - step)).log_prob(x[:, :3]).mean().clamp(-9)
        train(model, loss_of)
    """).by_default()
    assert (ran.status, ran.finding["cause"]) == (1, "math") and "-0.5 is negative" in ran.finding["summary"]
    assert not patched(job, ran)["verified"]


def test_a_matrix_that_a_solver_refuses(job):
    ran = job.run("""
        model = mlp()
        def loss_of(step, x, y):
            h = model(x) * torch.tensor([1, 1, float(step < 3)])
            gram = h.T @ h
            return torch.linalg.cholesky(gram).sum()  # guilty
        train(model, loss_of)
    """)
    assert (ran.finding["cause"], ran.finding["symptom"]) == ("math", "a solver rejected its matrix"), ran.stderr
    assert ran.finding["source"].endswith("# guilty") and "1e-4" in patched(job, ran)["code"]


def test_padding_is_no_records_fault(job):
    ran = job.run("""
        from torch.nn.utils.rnn import pad_sequence
        def collate(rows):
            return pad_sequence(rows, True, -math.inf)
        rows = [X[at, : 3 - (at == 29)] for at in range(128)]
        model, batches = mlp(), iter(torch.utils.data.DataLoader(rows, 8, collate_fn=collate))
        def loss_of(step, x, y):
            target = next(batches)
            return (model(x).softmax(1) * target).masked_fill(target < -1e3, 0).mean()
        train(model, loss_of)
    """)
    assert "collate function" in ran.finding["summary"] and ran.finding["records"] is None, ran.stderr
    assert "-1e9" in patched(job, ran)["code"]


def test_every_bad_buffer_is_named(job):
    ran = job.run("""
        model = nn.Sequential(nn.BatchNorm1d(8), nn.BatchNorm1d(8), mlp()).eval()
        model[0].running_mean.numpy()[:] = model[1].running_mean.numpy()[:] = math.nan
        train(model, lambda step, x, y: F.cross_entropy(model(x), y))
    """)
    assert "0.running_mean" in ran.finding["summary"] and "1 more: 1.running_mean" in ran.finding["summary"]
