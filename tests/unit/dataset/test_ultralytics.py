"""Data sets with a YAML file. An error stands for what Ultralytics 8.4 refuses or drops."""

import io
import json
import os
from pathlib import Path

import pytest
from PIL import Image

from whynan.dataset.lint import lint

from .test_lint import BOX, write


def picture(kind="PNG", size=(32, 32)):
    file = io.BytesIO()
    Image.effect_noise(size, 60).convert("RGB").save(file, kind)
    return file.getvalue()


SPLITS, NAMES = "train: images/train\nval: images/val\n", "names: [cat, dog]\n"
YAML = SPLITS + NAMES
LISTED = "train: train.txt\nval: images/val\n" + NAMES
POSE = YAML + "kpt_shape: [2, 3]\n"
POLYGON = "0 0.1 0.1 0.9 0.1 0.5 0.9\n"
PNG, JPEG = picture(), picture("JPEG")
FILES = {
    "data.yaml": YAML,
    **dict.fromkeys(("images/train/a.png", "images/train/b.png", "images/val/c.png"), PNG),
    **dict.fromkeys(("labels/train/a.txt", "labels/train/b.txt", "labels/val/c.txt"), BOX),
}


def label(text):
    return {"labels/train/a.txt": text}


def image(name, content):
    return {"images/train/a.png": None, f"images/train/{name}": content}


def pose(points):
    sound = "0 0.5 0.5 0.2 0.2 0.5 0.5 2 0 0 0"
    return {"data.yaml": POSE, "labels/train/b.txt": sound, "labels/val/c.txt": sound, **label(f"{BOX[:-1]} {points}")}


def without(*starts):
    return {name: None for name in FILES if name.startswith(starts)}


def moved(folder):
    return without("images", "labels") | {f"{folder}/{name}": FILES[name] for name in without("images", "labels")}


# Changes to FILES, where None removes a file, and the worst that is found.
CASES = {
    "sound": ({}, ""),
    "root left over": ({"data.yaml": "path: /content/no-such-set\n" + YAML}, "error missing"),
    "root from here": ({"data.yaml": "path: pets\n" + YAML, **moved("pets")}, ""),
    "root under datasets": ({"data.yaml": "path: pets\n" + YAML, **moved("datasets/pets")}, ""),
    "root through datasets": ({"data.yaml": "path: ../datasets/pets\n" + YAML, **moved("datasets/pets")}, ""),
    "root not there": ({"data.yaml": "path: pets\n" + YAML}, "error missing"),
    "root None": ({"data.yaml": "path: None\n" + YAML}, ""),
    "Roboflow's dots": ({"data.yaml": YAML.replace("images/", "../images/")}, ""),
    "dots in a list": ({"data.yaml": YAML.replace("images/train", "[../images/train]")}, "error missing"),
    "open bracket": ({"data.yaml": SPLITS + "names: [cat, dog\n"}, "error yaml"),
    "tab as indent": ({"data.yaml": SPLITS + "names:\n\t0: cat\n\t1: dog\n"}, "error yaml"),
    "deep brackets": ({"data.yaml": SPLITS + "names: " + "[" * 100_000}, "error yaml"),
    "control character": ({"data.yaml": YAML + "# \x01\n"}, ""),
    "no val": ({"data.yaml": "train: images/train\n" + NAMES}, "error yaml_key"),
    "validation": ({"data.yaml": YAML.replace("val:", "validation:")}, ""),
    "no names": ({"data.yaml": SPLITS}, "error names"),
    "names as text": ({"data.yaml": SPLITS + "names: cat, dog\n"}, "error yaml_key"),
    "names from 1": ({"data.yaml": SPLITS + "names: {1: cat, 2: dog}\n"}, "error names"),
    "nc in quotes": ({"data.yaml": SPLITS + "nc: '2'\n"}, ""),
    "nc too high": ({"data.yaml": YAML + "nc: 3\n"}, "error names"),
    "just over 1": (label("0 0.5 0.5 1.01 0.2"), "warning rounding"),
    "over 1": (label("0 0.5 0.5 1.011 0.2"), "error range"),
    "just under 0": (label("0 -0.01 0.5 0.2 0.2"), "warning rounding"),
    "under 0": (label("0 -0.011 0.5 0.2 0.2"), "error range"),
    "no width": (label("0 0.5 0.5 0 0.2"), "warning tiny_box"),
    "negative width": (label("0 0.5 0.5 -0.001 0.2"), "error empty_box"),
    "class too high": (label("2 0.5 0.5 0.2 0.2"), "error class_id"),
    "confidence": (label("0 0.5 0.5 0.2 0.2 0.9"), "error columns"),
    "twice": (label(BOX * 2), "warning duplicate"),
    "byte order mark": (label(BOX.encode("utf-8-sig")), ""),
    "UTF-16": (label(BOX.encode("utf-16")), "error encoding"),
    "box and polygon": (label(BOX + POLYGON), "error mixed"),
    "polygon among boxes": (label(POLYGON), "warning mixed_split"),
    "polygon in pixels": (label("0 3 3 29 3 16 29"), "error range"),
    "half a point": (label(POLYGON[:-1] + " 0.5"), "error columns"),
    "pose": (pose("0.4 0.4 2 0.6 0.6 1"), ""),
    "pose in pixels": (pose("12 12 2 0.6 0.6 1"), "error keypoint"),
    "pose with -1": (pose("-1 -1 0 0.6 0.6 1"), "error keypoint"),
    "pose too short": (pose("0.4 0.4 0.6 0.6"), "error columns"),
    "upper case": (image("a.JPG", JPEG), ""),
    "JPEG 2000": (image("a.jp2", picture("JPEG2000")), ""),
    "PPM": (image("a.ppm", picture("PPM")), "warning no_image"),
    "GIF under another name": (image("a.jpg", picture("GIF")), "error image"),
    "9 pixels": (image("a.png", picture(size=(32, 9))), "error image"),
    "PNG cut short": (image("a.png", PNG[:-200]), "error image"),
    "JPEG cut short": (image("a.jpg", JPEG[:-200]), "error image"),
    "JPEG with a tail": (image("a.jpg", JPEG + b"tail"), ""),
    "background": (label(None), "warning no_labels"),
    "empty train": (without("images/train") | {"images/train/.keep": ""}, "error empty_split"),
    "empty val": (without("images/val") | {"images/val/.keep": ""}, "error empty_split"),
    "unlabelled train": (without("labels/train"), "error unlabelled"),
    "unlabelled val": (without("labels/val"), "warning unlabelled"),
    "labels among images": (without("labels/train") | {"images/train/a.txt": BOX}, "error unlabelled"),
    "list": ({"data.yaml": LISTED, "train.txt": "./images/train/a.png\r\n./images/train/b.png \r\n"}, ""),
    "list with a gap": ({"data.yaml": LISTED, "train.txt": "./images/train/a.png\n./gone.png"}, "error missing"),
    "list without ./": ({"data.yaml": LISTED, "train.txt": "images/train/a.png"}, "error unlabelled"),
    "list with a space": (
        {"data.yaml": LISTED, "train.txt": "./images/train/a.png \n./images/train/b.png"},
        "warning skipped",
    ),
}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(tmp_path / ".config"))


def make(changes):
    write(Path(), {name: content for name, content in (FILES | changes).items() if content is not None})


def worst(entry="data.yaml"):
    found = {f"{problem['severity']} {problem['rule']}" for problem in lint(Path(entry), 1)["problems"]}
    return ", ".join(sorted({each for each in found if each.startswith("error")} or found))


@pytest.mark.parametrize("name", CASES)
def test_cases(name):
    changes, expected = CASES[name]
    make(changes)
    assert worst() == worst(".") == expected


def test_a_wrong_root_is_told_with_the_right_one():
    make(CASES["root left over"][0])
    assert {problem["fix"] for problem in lint(Path("data.yaml"), 1)["problems"]} == {f"Set `path: {Path.cwd()}`."}


def test_the_datasets_dir_setting():
    settings = {".config/Ultralytics/settings.json": json.dumps({"datasets_dir": os.path.abspath("store")})}
    make({"data.yaml": "path: pets\n" + YAML, **moved("datasets/pets"), **settings})
    assert worst() == "warning root"
    os.rename("datasets", "store")
    assert worst() == ""


def test_a_download_is_not_run():
    make({"data.yaml": f"path: pets\n{YAML}download: open('ran', 'w')\n", **without("images", "labels")})
    assert worst() == "warning download" and not os.path.exists("ran")


def test_other_yaml_files_are_left_alone():
    make({"chart.yaml": "name: {{ .Name }\n", "model.yaml": "nc: 2\nbackbone: []\n"})
    assert worst(".") == ""


def test_heif_needs_no_plug_in():
    make(image("a.heic", b"\0\0\0\x18ftypheic" + bytes(12)))
    assert worst() == ""


def test_masks_are_labels_too():
    make(without("labels") | {"masks/train/a.png": PNG})
    assert worst() == ""


@pytest.mark.skipif(".avif" not in Image.registered_extensions(), reason="this Pillow has no AVIF")
@pytest.mark.parametrize(("length", "expected"), [(None, ""), (100, "error image")])
def test_avif(length, expected):
    make(image("a.avif", picture("AVIF")[:length]))
    assert worst() == expected
