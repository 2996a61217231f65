"""A tiny detection task for Debian's `darknet`: find the bright square."""

import random

CONFIG = """\
[net]
batch=8
subdivisions=1
width=32
height=32
channels=3
momentum=0.9
decay=0.0005
learning_rate={rate}
max_batches={iterations}
policy=constant

[convolutional]
filters=8
size=3
stride=2
pad=1
activation=leaky

[convolutional]
filters=16
size=3
stride=2
pad=1
activation=leaky

[convolutional]
filters=12
size=1
stride=1
activation=linear

[yolo]
mask=0,1
anchors=8,8,28,28
classes=1
num=2
jitter=0
ignore_thresh=.5
truth_thresh=1
"""


def prepare(folder, rate, iterations=80):
    """Returns the command that trains."""
    chance = random.Random(0)
    for name in ("images", "labels", "backup"):
        (folder / name).mkdir()
    for index in range(40):
        left, top = chance.randrange(24), chance.randrange(24)
        bright = [left <= x < left + 8 and top <= y < top + 8 for y in range(32) for x in range(32)]
        pixels = bytes(220 if on else chance.randrange(60) for on in bright for _ in range(3))
        # Darknet goes by a file's content, and finds its label by this extension.
        (folder / f"images/{index}.jpg").write_bytes(b"P6 32 32 255\n" + pixels)
        (folder / f"labels/{index}.txt").write_text(f"0 {(left + 4) / 32} {(top + 4) / 32} 0.25 0.25\n")
    (folder / "train.txt").write_text("".join(f"images/{index}.jpg\n" for index in range(40)))
    (folder / "task.data").write_text("classes=1\ntrain=train.txt\nbackup=backup\n")
    (folder / "net.cfg").write_text(CONFIG.format(rate=rate, iterations=iterations))
    return ["darknet", "detector", "train", "task.data", "net.cfg"]
