from pathlib import Path

import pytest

from whynan.base.errors import UsageError
from whynan.dataset.lint import lint

CFG = """\
[net]
batch=64
learning_rate=0.001
burn_in=1000

[convolutional]
filters=21

[yolo]
mask = 0,1,2
anchors = 10,14,  23,27,  37,58
classes=2
num=3
"""
JPEG, BOX = b"\xff\xd8\xff\xe0", "1 0.5 0.5 0.2 0.2\n"


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())


@pytest.fixture
def darknet(tmp_path):
    files = {
        "net.cfg": CFG,
        "data/obj.data": "classes = 2\ntrain = data/train.txt\nnames = data/obj.names\nbackup = backup/\n",
        "data/obj.names": "cat\ndog\n",
        "data/train.txt": "data/obj/a.jpg\ndata\\obj\\b.jpg\n",
        **{"data/obj/a.jpg": JPEG, "data/obj/a.txt": BOX, "data/obj/b.jpg": JPEG, "data/obj/b.txt": ""},
    }
    write(tmp_path, files)
    return tmp_path


def found(path, gpus=1):
    return [(each["rule"], Path(each["file"]).name, each["line"]) for each in lint(path, gpus)["problems"]]


@pytest.mark.parametrize("entry", ["", "net.cfg", "data", "data/obj", "data/obj.data", "data/train.txt"])
def test_a_sound_set_is_clean_from_any_entry(darknet, entry):
    assert found(darknet / entry) == []


@pytest.mark.parametrize(
    ("line", "rule"),
    [
        ("2 0.5 0.5 0.2 0.2", "class_id"),
        ("-1 0.5 0.5 0.2 0.2", "class_id"),
        ("0 320 240 50 50", "range"),
        ("0 0.5 0.5 0 0.2", "empty_box"),
        ("0 0.5 0.5 0.0001 0.2", "tiny_box"),
        ("0 0.95 0.5 0.2 0.2", "edge"),
        ("0 nan 0.5 0.2 0.2", "not_finite"),
        ("0 0,5 0,5 0,2 0,2", "syntax"),
        ("0 0.5 0.5 0.2 0.2 0.93", "columns"),
        ("0 0.1 0.1 0.9 0.1 0.5 0.9", "not_a_box"),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_labels(darknet, line, rule, encoding):
    write(darknet, {"data/obj/a.txt": f"{BOX}\n{line}\n".replace("\n", "\r\n").encode(encoding)})
    assert found(darknet) == [(rule, "a.txt", 3)]


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("filters=21", "filters=255", [("filters", 7)]),
        ("filters=21", "filters=(classes+5)*3", [("filters", 7)]),
        ("[yolo]", "[Gaussian_yolo]", [("filters", 7)]),
        ("[yolo]\nmask = 0,1,2", "[region]\ncoords=4", []),
        ("burn_in=1000", "#burn_in=1000", [("burn_in", 1)]),
        ("10,14", "0,14", [("anchors", 11)]),
        ("0,1,2", "1,2,3", [("mask", 10)]),
        ("classes=2", "classes=3", [("classes", 12), ("filters", 7)]),
    ],
)
def test_cfg(darknet, old, new, expected):
    write(darknet, {"net.cfg": CFG.replace(old, new)})
    assert found(darknet) == [(rule, "net.cfg", line) for rule, line in expected]


def test_the_rate_is_multiplied_by_the_gpus(darknet):
    (problem,) = lint(darknet / "net.cfg", 4)["problems"]
    assert (problem["line"], problem["fix"]) == (3, "Set learning_rate=0.00025 and burn_in=4000.")


def test_missing_and_broken_files(darknet):
    write(darknet, {"data/train.txt": "data/obj/a.jpg\ngone.jpg\ndata/obj/c.jpg\n", "data/obj/c.jpg": b""})
    assert found(darknet) == [("missing", "train.txt", 2), ("image", "c.jpg", None), ("no_labels", "c.jpg", None)]


def test_a_rounded_value_is_an_error_only_for_darknet(darknet):
    write(darknet, {"data/obj/a.txt": "0 0.5 0.5 1.000001 0.2"})
    assert found(darknet) == [("range", "a.txt", 1)]
    assert found(darknet / "data/obj") == [("rounding", "a.txt", 1)]


def test_a_bare_folder_in_which_no_label_has_an_image(tmp_path):
    write(tmp_path, {"images/a.avif": b"\0\0\0\x1cftypavif", "labels/b.txt": BOX})
    assert lint(tmp_path, 1)["errors"] == 1
    write(tmp_path, {"labels/a.txt": BOX})
    assert lint(tmp_path, 1)["errors"] == 0


@pytest.mark.parametrize("name", ["a.txt", "a.cfg", "a.data", "a.yaml"])
@pytest.mark.parametrize("content", [None, b"", b"\0\1\2", b"some: [prose"])
def test_unusable_input(tmp_path, name, content):
    write(tmp_path, {} if content is None else {name: content})
    with pytest.raises(UsageError):
        lint(tmp_path / name, 1)
