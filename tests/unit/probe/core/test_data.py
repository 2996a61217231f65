"""Fields, names and substitutes, on plain Python and NumPy."""

import math
from collections import namedtuple
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from whynan.probe.core.base.errors import NotRun
from whynan.probe.core.data import comparison, fields, left_out, names
from whynan.probe.core.data.reader import Remote
from whynan.probe.core.data.sources import DataSource, Record
from whynan.probe.core.heal.remedy import Remedy


class Rows:
    def __init__(self, size=4, load=lambda index: np.full(3, float(index)), **columns):
        vars(self).update(columns, _size=size, _load=load)

    def __len__(self):
        return self._size

    def __getitem__(self, index):
        return self._load(index)


def source_of(dataset, collate=np.stack):
    source = DataSource(lambda: dataset)
    source.collate = collate
    return source


def test_fields_are_found_in_any_container_and_copied_in_kind():
    record = namedtuple("Pair", "image target")(np.ones(2), {"ids": [1, 2], "box": SimpleNamespace(size=math.inf)})
    assert fields.nonfinite_in(record) == {"item[1]['box']['size']"}
    duplicate = fields.mapped(record, lambda _, field: fields.own_copy(field))
    duplicate.image[0], duplicate.target["box"].size = 5, 0
    assert (record.image[0], record.target["box"].size, duplicate.target["ids"]) == (1, math.inf, [1, 2])


def test_a_sum_that_overflows_is_no_bad_value():
    with np.errstate(over="ignore"):
        assert fields.is_finite(np.full(9, 6e4, "float16"))


@pytest.mark.parametrize(
    ("record", "name"),
    [
        ({"id": "a7", "input_ids": [1, 2], "label_id": 3}, "a7"),
        ({"image_id": np.array(12), "file_name": "x/b.png"}, "x/b.png (12)"),
        ((np.ones(2), {"utt_id": "u1", "speaker_id": "s"}), "u1"),
        ({"text": "a sentence.", "label": 3}, None),
    ],
)
def test_a_record_is_named_by_its_id_fields(record, name):
    assert names.in_record(record) == name


@pytest.mark.parametrize(
    ("columns", "name"),
    [
        ({"samples": [(f"cat/{at}.jpg", 0) for at in range(4)], "targets": [0] * 4}, "cat/2.jpg"),
        ({"reader": SimpleNamespace(samples=[(f"{at}.png", 0) for at in range(4)])}, "2.png"),
        ({"labels": [{"im_file": f"{at}.jpg", "cls": np.ones(1)} for at in range(4)]}, "2.jpg"),
        ({"ids": np.arange(10, 14)}, "12"),
        ({"texts": list("abcd"), "names": ["same"] * 4}, None),
    ],
)
def test_a_record_is_named_by_the_data_sets_lists(columns, name):
    assert names.Listing(Rows(**columns)).name_of(2) == name


class Table(Rows):
    """As much of a Hugging Face data set as names are read from."""

    __module__ = "datasets.arrow_dataset"

    def __init__(self, **columns):
        super().__init__(20, lambda at: {key: values[at] for key, values in columns.items()})

    def with_format(self, _):
        return Rows(20, lambda at: SimpleNamespace(to_pylist=lambda: [self[at]]))


@pytest.mark.parametrize(("labels", "name"), [(range(20), "q2"), ([0, 1, 2] + [0] * 17, None)])
def test_a_dropped_id_column_is_read_from_a_table_that_provably_has_the_same_rows(labels, name):
    ids = [f"q{at}" for at in range(20)]
    tables = Table(id=ids[::-1], label=labels[::-1]), Table(id=ids, label=labels), Table(label=labels)
    with closing(Remote(source_of(tables[-1]))) as reader:
        assert reader.ask(math.inf, "listed", [2]) == [name]


def test_the_same_file_names_in_another_folder_are_not_left_out(tmp_path):
    def files_in(folder):
        folder.mkdir()
        for at in range(4):
            np.save(folder / f"{at}.npy", np.ones(2))
        return source_of(Rows(load=lambda at: np.load(folder / f"{at}.npy"), files=[f"{at}.npy" for at in range(4)]))

    training, validation = files_in(tmp_path / "train"), files_in(tmp_path / "val")
    with closing(Remote(training)) as reader:
        left_out.add("Rows", 4, reader.ask(math.inf, "identify", [2], 0))
    try:
        assert [2 in left_out.Substitutes(each).of([1, 2]) for each in (training, validation)] == [False, True]
    finally:
        left_out._requests.clear()


def test_wrappers_are_looked_through():
    first, second = Rows(2), Rows(3)
    both = Rows(5, datasets=[first, second], cumulative_sizes=[2, 5])
    subset = Rows(3, dataset=both, indices=[4, 0, 2])
    assert [names.innermost(subset, at) for at in range(3)] == [(second, 2), (first, 0), (second, 0)]


def test_a_large_image_keeps_its_one_bad_pixel():
    image = np.ones((3, 200, 300))
    image[2, 101, 7] = math.nan
    (field,) = comparison.compare({"image": image}, {"image": np.ones((3, 9, 9))}, ["image"])
    drawing = field["drawings"][0]
    assert (field["wrong"], drawing["kind"]) == ("1 of its 180,000 values is NaN", "image")
    assert [divmod(mark, drawing["width"]) for mark in drawing["marks"]] == [(25, 1)]


def test_a_child_moves_no_offset_and_writes_no_file(tmp_path):
    (tmp_path / "rows").write_bytes(bytes(range(9)))
    with (tmp_path / "rows").open("rb", buffering=0) as file:
        file.read(2)
        with closing(Remote(source_of(Rows(load=lambda _: np.array(list(file.read(3))))))) as reader:
            assert reader.ask(math.inf, "batch", [0])[0].tolist() == [[2, 3, 4]]
        assert file.tell() == 2
    caching = Rows(load=lambda _: (tmp_path / "cache").write_text("x"))
    with closing(Remote(source_of(caching))) as reader, pytest.raises(NotRun, match="writes files"):
        reader.ask(math.inf, "batch", [0])
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize(("collate", "keeps"), [(np.stack, True), (lambda rows: np.sort(rows, 0), False)])
def test_places_are_trusted_only_where_the_collate_function_keeps_them(collate, keeps):
    with closing(Remote(source_of(Rows(), collate))) as reader:
        assert reader.ask(math.inf, "keeps_order", [2, 0, 1]) is keeps


@settings(derandomize=True, max_examples=25, deadline=None)
@given(
    st.sets(st.integers(0, 19), min_size=1, max_size=5), st.lists(st.lists(st.integers(0, 19), min_size=1), max_size=6)
)
def test_batches_keep_their_size_and_their_sound_records(bad, batches):
    left_out.add("Rows", 20, [Record(index) for index in sorted(bad)])
    try:
        substitutes = left_out.Substitutes(source_of(Rows(20)))
        for batch in batches:
            taken = substitutes.of(batch)
            assert all(new not in bad if old in bad else new == old for old, new in zip(batch, taken, strict=True))
    finally:
        left_out._requests.clear()


@pytest.mark.parametrize("records", [[{"index": "3"}], [{"index": -1}], [{}], [3], [{"index": 3, "run": "x"}], []])
def test_a_damaged_list_of_records_is_refused(records):
    with pytest.raises(ValueError, match="record"):
        Remedy.from_json({"action": "leave_out", "framework": "torch", "dataset": "Rows", "records": records})
