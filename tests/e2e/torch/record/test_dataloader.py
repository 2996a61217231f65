"""A DataLoader's fetches go unrecorded, and a bad batch is still traced into the data set."""

from pathlib import Path

import pytest
from harness import assert_blames, assert_untouched

SCRIPTS = Path(__file__).with_name("scripts")

LOADER = """
    import numpy
    from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset
    class Rows(Dataset):
        fetched = 0
        def __init__(self, prepare=lambda row: row):
            self.prepare = prepare
        def __len__(self):
            return len(X)
        def __getitem__(self, index):
            self.fetched += 1
            return self.prepare(X[index]), Y[index]
    def standardise(row):
        return (row - row.mean()) / row.std()  # guilty
    def train_on(rows, prepare=lambda x: x, model=None):
        model, batches = model or mlp(), iter(DataLoader(rows, 32))
        def loss_of(*_):
            x, y = next(batches)
            return F.cross_entropy(model(prepare(x)), y)
        train(model, loss_of, 7)
"""
NOISE = {
    "none": "0",
    "global": "torch.randn(8) * random.random() * numpy.random.rand()",
    "attribute": "self.parts[0]['generator'].normal() + torch.rand(8, generator=self.generator)",
    "module": "shared.random()",
}


@pytest.mark.parametrize("noise", NOISE)
def test_a_bad_sample_is_traced_into_the_data_set(job, noise):
    source = f"""
    X[140], shared = 1, random.Random(0)
    class Prepare(nn.Module):
        def __init__(self):
            super().__init__()
            self.parts, self.generator = [{{"generator": numpy.random.default_rng(0)}}], torch.Generator()
        def forward(self, row):
            return standardise(row) + 0.1 * ({NOISE[noise]})
    train_on(Subset(Rows(Prepare()), range(250)))
    """
    assert_blames(job.run(LOADER + source), "data", "div", step=4, samples=[12])


def test_a_batch_that_the_loop_spoils_in_place(job):
    source = """
    X[140] = 0
    def rescale(x):
        return x.div_(x.abs().sum(1, keepdim=True))  # guilty
    train_on(TensorDataset(X, Y), rescale)
    """
    assert_blames(job.run(LOADER + source), "data", "div", step=4, samples=[12])


def test_a_data_set_spoiled_before_training(job):
    source = """
    counts = torch.ones(len(X), 1).index_fill(0, torch.tensor(140), 0)
    rows = X / counts  # guilty
    train_on(TensorDataset(rows, Y))
    """
    assert_blames(job.run(LOADER + source), "data", "div", step=4, samples=[12])


def test_a_data_set_that_dies_of_its_own_nan(job):
    source = """
    X[140] = 1
    def checked(row):
        row = standardise(row)
        assert not row.isnan().any()
        return row
    train_on(Rows(checked))
    """
    assert_blames(job.run(LOADER + source), "data", "div", step=4)


def test_a_batch_that_comes_out_otherwise_the_second_time_is_taken_as_it_was(job):
    source = """
    rows = Rows(lambda row: row / (rows.fetched != 141))
    train_on(rows)
    """
    finding = job.run(LOADER + source).finding
    assert (finding["cause"], finding["phase"], finding["op"], finding["samples"]) == ("data", "input", None, [12])


@pytest.mark.parametrize("flag", ["--no-stop", "--heal"])
def test_a_run_that_goes_on_never_fetches_twice(job, flag):
    ran = job.run(LOADER + "    X[140], rows = 1, Rows(standardise)\n    train_on(rows)\n    print(rows.fetched)", flag)
    assert ran.stdout.splitlines()[-1] == str(7 * 32)
    assert ran.finding["source"].endswith("# guilty")


def test_a_quiet_replay_never_fetches_twice(job):
    source = """
    rows = Rows(lambda row: row.index_fill(0, torch.tensor(0), math.nan))
    train_on(rows, lambda x: x.nan_to_num() * (1e7 if rows.fetched == 6 * 32 else 1))
    print(rows.fetched, random.random(), torch.rand(1))
    """
    assert_untouched(job, LOADER + source, steps=7)


def test_a_fetch_that_takes_part_in_the_graph_stays_recorded(job):
    source = """
    model = mlp()
    model.gain = nn.Parameter(torch.ones(8))
    X[140] = 0
    def scale(row):
        return (row * model.gain).square().sqrt()  # guilty
    train_on(Rows(scale), model=model)
    """
    assert_blames(job.run(LOADER + source), "math", "sqrt", step=4)


def test_the_probes_work_does_not_grow_with_the_batch_and_the_data_set_is_freed(job):
    source = """
    import gc, weakref
    class Collated(Rows):
        def collate(self, samples):
            return torch.stack([row for row, _ in samples])
    def count(frame, event, _):
        entered.append(event == "call" and frame.f_globals["__name__"].startswith("_whynan_probe"))
    for size in (16, 64):
        rows, entered = Collated(standardise), []
        batches = iter(DataLoader(rows, size, collate_fn=rows.collate))
        next(batches), next(batches)
        sys.setprofile(count); next(batches); sys.setprofile(None)
        kept = weakref.ref(rows)
        del rows, batches
        gc.collect()
        print(sum(entered), kept())
    """
    small, large = job.run(LOADER + source).stdout.splitlines()
    assert small == large and large.endswith(" None") and 0 < int(large.split()[0]) < 140


def test_the_spread_of_a_short_last_batch_is_no_fault_of_its_sample(job):
    ran = job.run(SCRIPTS / "spread_short_last_batch.py")
    assert_blames(ran, "data", "std", fix=False, step=4)
    assert ran.finding["summary"].startswith("The batch has only one sample")
    assert ran.finding["fixes"][0]["summary"] == "If this is the last, short batch of an epoch, drop it."
