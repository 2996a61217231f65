"""CUDA paths. `python -m pytest -m gpu` runs them, with no network. Elsewhere they are skipped."""

import json
import subprocess
import sys

import pytest
from harness import assert_blames, assert_untouched

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module", autouse=True)
def _needs_cuda():
    if subprocess.run([sys.executable, "-c", "import torch; exit(not torch.cuda.is_available())"]).returncode:
        pytest.skip("no CUDA device")


ON_CUDA = "    X, Y = X.cuda(), Y.cuda()\n"


def test_healthy_mixed_precision_run_is_untouched(job):
    assert_untouched(
        job,
        ON_CUDA
        + """
    model = nn.Sequential(nn.Dropout(0.2), mlp()).cuda()
    optimizer, scaler = torch.optim.AdamW(model.parameters(), fused=True), torch.amp.GradScaler(init_scale=2.0**24)
    for step in range(30):
        with torch.autocast("cuda"):
            loss = F.cross_entropy(model(X), Y)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        print(loss.item())
    """,
    )


def test_graph_capture_is_left_alone(job):
    assert_untouched(
        job,
        ON_CUDA
        + """
    model, stream, graph = mlp().cuda(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        F.cross_entropy(model(X), Y).backward()
    torch.cuda.current_stream().wait_stream(stream)
    model.zero_grad()
    with torch.cuda.graph(graph):
        loss = F.cross_entropy(model(X), Y)
        loss.backward()
    graph.replay()
    print(loss.item())
    """,
    )


def test_scripts_fault_behind_dropout_stays_the_scripts_and_its_capsule_replays(job):
    ran = job.run(
        ON_CUDA
        + """
    model = nn.Sequential(mlp(), nn.Dropout(0.5)).cuda()
    train(model, lambda step, x, y: model(x).square().sqrt().mean())  # guilty
    """
    )
    assert_blames(ran, "math", "sqrt", device="cuda:0")
    assert (ran.outcomes["cpu"], ran.outcomes["audit"]) == ("nonfinite", "finite")
    result = json.loads(job.whynan("replay", "--json", ran.finding["capsule"]["path"]).stdout)
    assert (result["reproduced"], result["here"]["device"]) == (True, "cuda:0")
    assert result["here"]["environment"]["devices"][0]["uuid"]


def test_overflow_tries_the_other_kernels_and_is_precision(job):
    ran = job.run(
        ON_CUDA
        + """
    model = nn.Conv1d(8, 8, 1).cuda()
    model.weight.data *= 1000
    with torch.autocast("cuda"):
        loss = model(1000 * X.T).float().mean()  # guilty
    loss.backward()
    """
    )
    assert_blames(ran, "precision", "convolution")
    assert ran.outcomes["cudnn_off"] == "nonfinite"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_audit_clears_cudnn_and_fused_attention(job, dtype):
    ran = job.run(
        ON_CUDA
        + f"""
    model = nn.ModuleList([nn.Conv1d(8, 64, 3), nn.BatchNorm1d(64), nn.LSTM(64, 64, batch_first=True),
                           nn.TransformerEncoderLayer(64, 4, 128, 0.0, batch_first=True)]).cuda()
    with torch.autocast("cuda", torch.{dtype}, enabled={dtype != "float32"}):
        h = model[1](model[0](X.view(8, 32, 8).mT)).mT
        loss = model[3](model[2](h)[0])[..., 0].mean()
    loss.backward()
    """,
        "--audit",
    )
    assert ran.report["status"] == "healthy", ran.stderr
    assert "agree with the CPU" in ran.report["notes"][0]


def test_compare_on_a_script_that_hard_codes_cuda(job):
    job.write(
        ON_CUDA
        + """
    model = nn.Sequential(nn.Dropout(0.1), mlp()).cuda()
    train(model, lambda step, x, y: F.cross_entropy(model(x), y), 60)
    """
    )
    result = json.loads(job.whynan("compare", "--json", "train.py").stdout)
    assert (result["parted_at"], result["same_random_numbers"]) == (None, False)
