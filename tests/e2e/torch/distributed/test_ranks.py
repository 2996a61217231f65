"""Jobs of several ranks: who is blamed, and that nobody hangs."""

import textwrap
import time

import pytest
from harness import assert_blames
from ranks_job import LOOPBACK, bad_sample, forked

SHARDED = """
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
    def sharded(model, dtype=None):
        options = dict(mesh=init_device_mesh("cpu", (4,)), mp_policy=MixedPrecisionPolicy(param_dtype=dtype))
        fully_shard(model[0], **options)
        return fully_shard(model, **options)
"""
DAMAGE = """
    library = torch.library.Library("c10d", "IMPL")
    kernel = torch.library.get_kernel("c10d::allreduce_", "CPU")
    def damaging(keys, tensors, *args, **kwargs):
        if rank == 1 and tensors[0].numel() > 100 and tensors[0].is_floating_point():
            tensors[0][7] = {}
        # Kept, or gloo's thread would need the interpreter lock to free it, while this kernel holds that lock.
        results.append(kernel.call_boxed(keys, tensors, *args, **kwargs))
        return results[-1]
    results = []
    library.impl("allreduce_", damaging, "CPU", with_keyset=True, allow_override=True)
    model = DDP(mlp())
    loop(rank, model, lambda step, x, y: F.cross_entropy(model(x), y))
"""


def run(job, *parts, flags=(), **options):
    return job.run(forked("".join(map(textwrap.dedent, parts)), **options), *flags, environment=LOOPBACK)


def assert_job_untouched(job, *parts, steps):
    ran = run(job, *parts)
    assert (ran.status, ran.report["status"], ran.report["steps_watched"]) == (0, "healthy", steps), ran.stderr
    assert sorted(ran.stdout.splitlines()) == sorted(job.unwatched(environment=LOOPBACK).stdout.splitlines()) != []
    assert len(ran.own_lines) == 1 and "on 4 ranks" in ran.own_lines[0]


def test_bad_sample_is_blamed_on_its_rank_and_every_rank_leaves_evidence(job):
    ran = run(job, bad_sample())
    assert_blames(ran, "data", rank=2, samples=[5], step=3, weights_hit=False)
    assert [row["loss"] == "nan" for row in ran.report["ranks"]] == [False, False, True, False]
    assert ran.finding["host"] and ran.stderr.count("cause: data") == 1


@pytest.mark.parametrize("options", ["", "gradient_as_bucket_view=True, find_unused_parameters=True"])
def test_gradient_that_is_bad_on_one_rank_under_no_sync_and_a_comm_hook(job, options):
    ran = run(
        job,
        f"""
        model = DDP(mlp(), {options})
        model.register_comm_hook(None, default_hooks.allreduce_hook)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(8):
            with contextlib.nullcontext() if step % 2 else model.no_sync():
                out = model(own_batch(step, rank)[0])
                gap = out - out.detach() if (rank, step) == (3, 4) else out
                gap.square().sum().sqrt().backward()  # guilty
            if step % 2:
                optimizer.step()
                optimizer.zero_grad()
        """,
    )
    assert_blames(ran, "math", "sqrt", rank=3, step=4, weights_hit=False)


def test_ranks_stuck_in_a_collective_are_let_go_within_the_groups_timeout(job):
    ran = run(
        job,
        """
        model = DDP(mlp())
        for step in range(8):
            with contextlib.nullcontext() if step % 2 else model.no_sync():
                out = model(own_batch(step, rank)[0]).abs()
                (out - 9 * ((rank, step) == (1, 2))).log().sum().backward()  # guilty
        """,
        timeout=30,
    )
    assert_blames(ran, "math", "log", rank=1, step=2)
    assert len(ran.report["ranks"]) == 4 and "gloo" not in ran.stderr


@pytest.mark.parametrize("exchange", ["inside", "between"])
def test_rank_that_only_received_the_nan_is_not_blamed(job, exchange):
    ran = run(
        job,
        f"""
        def with_the_others(own):
            gathered = [torch.zeros_like(own) for _ in range(4)]
            dist.all_gather(gathered, own.detach())
            return (own @ torch.cat(gathered).T).square().mean()
        class Net(nn.Linear):
            def forward(self, x, shift):
                own = (super().forward(x).abs() + shift).log()  # guilty
                return with_the_others(own) if {exchange == "inside"} else own
        model = DDP(Net(8, 4))
        def loss_of(step, x, y):
            out = model(x, -9.0 if (rank, step) == (3, 2) else 1.0)
            return with_the_others(out) if out.dim() else out
        loop(rank, model, loss_of)
        """,
    )
    assert_blames(ran, "math", "log", fix=False, rank=3, step=2)


def test_gradients_that_the_script_reduces_itself(job):
    ran = run(
        job,
        """
        model = mlp()
        def loss_of(step, x, y):
            out = model(x)
            return (out - out.detach() * ((rank, step) == (1, 2))).square().sum().sqrt()  # guilty
        loop(rank, model, loss_of, before_update=lambda: [dist.all_reduce(p.grad) for p in model.parameters()])
        """,
    )
    assert_blames(ran, "math", "sqrt", rank=1, step=2)


@pytest.mark.parametrize("garbage", ["math.nan", "1e15"])
def test_damaged_transfer(job, garbage):
    ran = run(job, DAMAGE.format(garbage))
    found = ran.finding
    assert (found["cause"], found["confidence"], found["op"], found["rank"]) == (
        "distributed",
        "proven",
        "all_reduce",
        None,
    ), ran.stderr
    assert ran.outcomes["collective"] == "nonfinite" and "NCCL_P2P_DISABLE" in ran.stderr


def test_overflow_in_a_compression_hook(job):
    ran = run(
        job,
        """
        model = DDP(mlp())
        model.register_comm_hook(None, default_hooks.fp16_compress_hook)
        loop(rank, model, lambda step, x, y: 3e6 * F.cross_entropy(model(x), y))
        """,
    )
    assert (ran.finding["cause"], ran.finding["rank"]) == ("distributed", None), ran.stderr
    assert [ran.outcomes[name] for name in ("collective", "comm_hook", "own_gradients")] == [
        "finite",
        "finite",
        "nonfinite",
    ]
    assert "overflow in the comm hook" in ran.finding["summary"] and "without the comm hook" in ran.working_fixes[0]


def test_no_stop_lets_the_job_finish_after_the_collective_was_tested(job):
    ran = run(job, DAMAGE.format("math.nan"), flags=["--no-stop"])
    assert (ran.finding["cause"], ran.outcomes["collective"]) == ("distributed", "nonfinite"), ran.stderr
    assert (ran.status, ran.report["exit_status"], len(ran.stdout.splitlines())) == (86, 0, 32)


@pytest.mark.slow
def test_rank_killed_in_mid_diagnosis_leaves_a_partial_report_and_the_others_exit(job):
    work = """
        class Dying(nn.Linear):
            def forward(self, x):
                if x.dtype == torch.float64 or (x * 1).dtype == torch.float64:
                    os.kill(os.getpid(), signal.SIGKILL)
                return super().forward(x)
        model = DDP(Dying(8, 3))
        loop(rank, model, lambda step, x, y: (model(x).abs() - 9 * ((rank, step) == (2, 1))).sqrt().sum())
    """
    # A launcher that ends nobody, as srun does by default.
    source = forked(work, timeout=16).replace('"fork")', '"fork", join=False)')
    began = time.monotonic()
    ran = job.run(source, environment=LOOPBACK)
    assert (ran.status, ran.finding["rank"], ran.finding["op"], ran.report["complete"]) == (86, 2, "sqrt", False)
    assert "Rank 2 stopped answering" in ran.stderr and time.monotonic() - began < 60


def test_healthy_ddp_is_untouched_and_gets_no_extra_collective(job):
    work = """
        model = DDP(mlp(), static_graph=True)
        optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu", 2.0**20)
        for step in range(8):
            with torch.autocast("cpu", torch.float16):
                loss = F.cross_entropy(model(own_batch(step, rank)[0]), batch(step)[1])
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            say(rank, step, loss)
        model = DDP(mlp())
        model.register_comm_hook(None, default_hooks.fp16_compress_hook)
        with model.join():
            loop(rank, model, lambda step, x, y: F.cross_entropy(model(x), y), steps=2 + rank)
        say(rank, "collectives", torch.tensor(dist.group.WORLD._get_sequence_number_for_group()))
    """
    assert_job_untouched(job, work, steps=13)


def test_healthy_fsdp_is_untouched(job):
    work = """
        model = sharded(mlp())
        clip = lambda: nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        loop(rank, model, lambda step, x, y: F.cross_entropy(model(x), y), before_update=clip)
        say(rank, "collectives", torch.tensor(dist.group.WORLD._get_sequence_number_for_group()))
    """
    assert_job_untouched(job, SHARDED, work, steps=8)


def test_fsdp_bad_sample_before_a_clip(job):
    clip = ", before_update=lambda: nn.utils.clip_grad_norm_(model.parameters(), 1.0)"
    assert_blames(
        run(job, SHARDED, bad_sample("sharded(mlp())", 3, clip)), "data", fix=False, rank=3, samples=[5], step=3
    )


def test_fsdp_gradient_that_is_bad_on_one_rank(job):
    work = """
        model = sharded(mlp())
        def loss_of(step, x, y):
            out = model(x)
            return (out - out.detach() * ((rank, step) == (1, 2))).square().sum().sqrt()  # guilty
        loop(rank, model, loss_of)
    """
    assert_blames(run(job, SHARDED, work), "math", "sqrt", fix=False, rank=1, step=2)


def test_fsdp_mixed_precision(job):
    work = """
        model = sharded(mlp(), torch.float16)
        def loss_of(step, x, y):
            return (model(x).abs() + 12 * ((rank, step) == (2, 2))).exp().log().mean()  # guilty
        loop(rank, model, loss_of)
    """
    assert_blames(run(job, SHARDED, work), "precision", "exp", fix=False, rank=2, step=2)


def test_nan_that_a_rank_dies_of(job):
    work = """
        model = DDP(mlp())
        def loss_of(step, x, y):
            scale = (model(x).abs() - 9 * ((rank, step) == (1, 2))).sqrt()  # guilty
            return -torch.distributions.Normal(0, scale + 1).log_prob(torch.zeros(3)).mean()
        loop(rank, model, loss_of)
    """
    assert_blames(run(job, work, size=2), "math", "sqrt", rank=1)
