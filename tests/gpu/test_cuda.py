"""CUDA paths. `python -m pytest -m gpu` runs them, with no network. Elsewhere they are skipped."""

import json
from pathlib import Path

import pytest
from harness import assert_blames, assert_healed, assert_untouched
from ranks_job import LOOPBACK, forked

SCRIPTS = Path(__file__).with_name("scripts")

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("needs_cuda")]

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


SPOILED = """
    class Net(nn.Sequential):
        def forward(self, x):
            return super().forward(x.sqrt())  # guilty
    net = Net(*mlp()).cuda()
    X = X.abs()
    X[45, 2] = -1
"""


@pytest.mark.parametrize(
    "wrapped",
    ["nn.DataParallel(net, [0, 0])", "torch.compile(net)", "torch.compile(net, mode='reduce-overhead')"],
)
def test_wrapped_model(job, wrapped):
    source = (
        ON_CUDA + SPOILED + f"    model = {wrapped}\n    train(model, lambda s, x, y: F.cross_entropy(model(x), y))"
    )
    ran = job.run(source)
    assert ran.finding["cause"] in ("data", "math") and ran.finding["source"].endswith("# guilty"), ran.stderr
    assert (ran.finding["step"], ran.finding["samples"]) == (5, [5]), ran.stderr
    assert_untouched(job, source.replace("= -1", "= 1"), steps=12)


def test_ddp_over_nccl(job):
    source = """
    torch.distributed.init_process_group("nccl", "file://" + __file__ + ".store", rank=0, world_size=1)
    model = nn.parallel.DistributedDataParallel(net, [0])
    train(model, lambda step, x, y: F.cross_entropy(model(x), y))
    """
    ran = job.run(ON_CUDA + SPOILED + source, environment={"NCCL_SOCKET_IFNAME": "lo"})
    assert ran.finding["source"].endswith("# guilty") and ran.finding["samples"] == [5], ran.stderr


def test_two_ranks_on_one_card(job):
    work = """
        model = DDP(mlp().cuda())
        def loss_of(step, x, y):
            return (model(x.cuda()) * ((rank, step) != (1, 3))).square().sum().sqrt()  # guilty
        loop(rank, model, loss_of)
    """
    ran = job.run(forked(work, size=2), environment=LOOPBACK)
    assert (ran.finding["cause"], ran.finding["rank"], ran.finding["op"]) == ("math", 1, "sqrt"), ran.stderr


def test_a_batch_that_arrives_on_a_side_stream_is_redone_without_its_bad_sample(job):
    source = SCRIPTS / "batch_arrives_on_side_stream.py"
    heal = assert_healed(job.run(source, "--heal"), "without_samples")
    assert heal["actions"][0]["samples"] == [{"step": 5, "samples": [5]}]


def test_a_nan_that_trips_an_assertion_in_a_kernel(job):
    source = """
    model = Net(*mlp(1), nn.Sigmoid()).cuda()
    train(model, lambda step, x, y: F.binary_cross_entropy(model(x)[:, 0], (y > 0).float()))
    """
    ran = job.run(ON_CUDA + SPOILED + source)
    assert (ran.status, ran.report["complete"], ran.report["probe_failure"]) == (1, False, None), ran.stderr
    assert "the first 5 steps" in ran.stderr and "the last step was not checked" in ran.stderr


GRAPHED = """
    model, stream, graph = mlp().cuda(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    optimizer = torch.optim.Adam(model.parameters(), capturable=True)
    x, y = (each.cuda() for each in batch(0))
    def step():
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss.detach()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    torch.cuda.current_stream().wait_stream(stream)
    optimizer.zero_grad()
    with torch.cuda.graph(graph):
        loss = step()
    for number in range(1, 12):
        x.copy_(batch(number)[0])
        graph.replay()  # guilty
        print(loss.item())
"""


def test_replays_of_a_captured_step_are_watched(job):
    assert_untouched(job, GRAPHED, steps=12)
    ran = job.run("    X[45, 2] = math.nan\n" + GRAPHED)
    assert_blames(ran, "unknown", fix=False, step=5, weights_hit=True)
    assert "CUDA graph" in ran.stderr


def test_a_graphed_module_takes_each_step_once(job):
    source = """
    model = torch.cuda.make_graphed_callables(mlp().cuda(), (X[:8].clone(),))
    train(model, lambda step, x, y: F.cross_entropy(model(x), y))
    """
    ran = assert_untouched(job, ON_CUDA + source)
    assert 12 <= ran.report["steps_watched"] <= 15  # its three warm-up passes may count


COUNTED = """
    import json, warnings
    def work_in_a_step(layers):
        blocks = (nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)) for _ in range(layers))
        model = nn.Sequential(*blocks).cuda()
        optimizer = torch.optim.SGD(model.parameters(), 1e-3)
        def step():
            model(X).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        for _ in range(5):
            step()
        with torch.profiler.profile() as profile:
            step()
        names = [event.name for event in profile.events()]
        return [sum(part in name for name in names) for part in ("cudaStreamSynchronize", "LaunchKernel")]
    print(json.dumps([work_in_a_step(2), work_in_a_step(12)]))
"""


def test_a_step_costs_one_synchronisation_and_a_fixed_count_of_kernels(job):
    job.write(ON_CUDA + COUNTED)
    plain, watched = (json.loads(ran.stdout) for ran in (job.unwatched(), job.watched()))
    small, large = ([ours - its for ours, its in zip(*pair, strict=True)] for pair in zip(watched, plain, strict=True))
    assert small == large and small[0] == 1 and 0 < small[1] <= 12, (plain, watched)
