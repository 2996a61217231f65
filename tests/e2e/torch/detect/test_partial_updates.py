"""Updates that leave most of the weights alone: the probe reads little, and misses nothing."""

import pytest
from harness import assert_blames, assert_untouched

TABLE = """
    table = nn.Embedding(20_000, 64, sparse=True)
    def loss_of(step, x, y):
        return table(torch.arange(step * 8, step * 8 + 8)).sum()
"""
ELEMENTS_READ = """
    def count(frame, event, _):
        if event == "call" and frame.f_code.co_qualname == "Measurement.__init__":
            read[-1] += sum(tensor.numel() for tensor in frame.f_locals["tensors"] if not tensor.is_sparse)
    read = [0]
    sys.setprofile(count)
    train(model, lambda *batch: read.append(0) or loss_of(*batch), 102, optimizer)
    sys.setprofile(None)
    print(*read[1:])
"""


def elements_read(job, source):
    return [int(count) for count in job.run(source + ELEMENTS_READ).stdout.splitlines()[-1].split()]


def test_of_a_sparse_table_only_the_moved_rows_are_read_and_all_now_and_then(job):
    read = elements_read(job, TABLE + "    model, optimizer = table, torch.optim.SparseAdam(table.parameters())")
    assert read[1:] == [8 * 64] * 98 + [20_000 * 64] + [8 * 64] * 2


def test_weights_with_no_gradient_are_not_read_again(job):
    source = """
    model = nn.ModuleList(nn.Linear(8, 3) for _ in range(50))
    optimizer = torch.optim.Adam(model.parameters())
    def loss_of(step, x, y):
        return F.cross_entropy(model[step % 50](x), y)
    """
    assert set(elements_read(job, source)[1:99]) == {2 * 27}


@pytest.mark.parametrize("rule", ["SGD", "Adagrad", "SparseAdam"])
def test_a_row_that_an_update_spoils_is_caught_at_once(job, rule):
    source = f"""
    optimizer = torch.optim.{rule}(table.parameters(), 0.01)
    def scheduled(step, *batch):
        optimizer.param_groups[0]["lr"] = math.inf if step == 5 else 0.01
        return loss_of(step, *batch)
    train(table, scheduled, 12, optimizer)
    """
    finding = job.run(TABLE + source).finding
    assert (finding["step"], finding["phase"], finding["weights_hit"]) == (5, "update", True)


@pytest.mark.parametrize(
    ("weight", "steps", "step"), [("idle.weight", 12, 5), ("idle.weight.data", 120, 99), ("idle.weight.data", 12, 11)]
)
def test_an_idle_weight_that_the_script_spoils_is_caught_before_it_is_saved(job, weight, steps, step):
    source = f"""
    model, idle = mlp(), nn.Linear(4, 4)
    optimizer = torch.optim.Adam([*model.parameters(), *idle.parameters()])
    def loss_of(step, x, y):
        if step == 5:
            with torch.no_grad():
                {weight}.fill_(math.nan)
        return F.cross_entropy(model(x), y)
    train(model, loss_of, {steps}, optimizer)
    torch.save(idle.state_dict(), "idle.pt")
    """
    finding = job.run(source).finding
    assert not (job.folder / "idle.pt").exists()
    assert (finding["step"], finding["weights_hit"]) == (step, True)


def test_a_healthy_sparse_run_is_untouched(job):
    assert_untouched(job, TABLE + "    train(table, loss_of, 12, torch.optim.Adagrad(table.parameters()))", steps=12)


@pytest.mark.parametrize("bad_step", [3, 99])
def test_a_lazy_layer_that_has_not_run_yet_is_passed_over(job, bad_step):
    source = f"""
    model = mlp()
    model[0].side = nn.LazyLinear(3)
    def loss_of(step, x, y):
        return ((model if step < 6 else model[0].side)(x) * (step != {bad_step})).square().sum().sqrt()  # guilty
    train(model, loss_of, 8)
    """
    if bad_step < 8:
        assert_blames(job.run(source), "math", "sqrt", fix=False, step=3)
    else:
        assert_untouched(job, source, steps=8)
