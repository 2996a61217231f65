import json

import pytest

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


def test_the_command(job, darknet):
    clean = job.whynan("dataset", ".")
    assert clean.status == 0 and "This is lint" in clean.stdout
    write(darknet, {"data/obj/a.txt": "0 320 240 50 50\n" * 7})
    ran = job.whynan("dataset", ".")
    assert ran.status == 86 and "a.txt:1: error" in ran.stdout and "2 more" in ran.stdout
    result = json.loads(job.whynan("dataset", "--json", ".").stdout)
    assert (result["format"], result["errors"]) == (1, 7)
