"""Times `whynan log` on a large generated log, and checks that it finds the step at which the loss broke.

    python benchmarks/log_speed.py [--megabytes 1000] [--trainer darknet|mmengine|tqdm|csv]

Exits with 1 if a target is missed. Needs Linux or macOS, and room for the log in the temporary folder.
"""

import argparse
import json
import math
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MOST_SECONDS_A_GIGABYTE = 60
MOST_MEGABYTES = 200
SOUND_SHARE = 0.9

_HEAD = (
    "v3 (iou loss, Normalizer: (iou: 0.07, obj: 1.00, cls: 1.00) Region {layer} Avg (IOU: {{x:f}}), count: {{count}}, "
    "class_loss = {{x:f}}, iou_loss = {{y:f}}, total_loss = {{loss:f}}\n"
)
# The header, then one step's output.
TRAINERS = {
    "darknet": (
        "",
        "".join(_HEAD.format(layer=layer) for layer in (139, 150, 161)) * 4
        + " @: {loss:f}, {loss:f} avg loss, 0.001000 rate, {y:f} seconds, @0 images, {x:f} hours left\n",
    ),
    "mmengine": (
        "",
        "05/14 10:02:11 - mmengine - INFO - Iter(train) [@/90000000]  lr: 2.0000e-03  eta: 1:02:03  time: {x:.4f}  "
        "memory: 4100  grad_norm: {y:.4f}  loss: {loss:.4f}  loss_cls: {x:.4f}\n",
    ),
    "tqdm": ("", "\r 41%|████▏     | @/90000000 [10:03<41:10, {y:.2f}it/s, loss={loss:.3g}]"),
    "csv": ("step,lr,loss,accuracy\n", "@,0.001,{loss},{x}\n"),
}


def write_log(path: Path, trainer: str, size: int) -> int:
    """Returns the first step whose loss is NaN. Steps are drawn from a pool, since formatting each is slow."""
    header, template = TRAINERS[trainer]
    draw = random.Random(0)

    def pool(scale: float) -> list[str]:
        return [
            template.format(
                loss=scale * draw.lognormvariate(0.5, 0.5),
                x=draw.random(),
                y=draw.uniform(0, 20),
                count=draw.randrange(30),
            )
            for _ in range(20_000)
        ]

    step = 1
    with path.open("w", encoding="utf-8", newline="") as file:
        file.write(header)
        for steps, end in ((pool(1), size * SOUND_SHARE), (pool(math.nan), size)):
            first_step = step
            while file.tell() < end:
                file.write(
                    "".join(text.replace("@", str(n)) for n, text in enumerate(draw.choices(steps, k=500), step))
                )
                step += 500
    return first_step


def measure(path: Path) -> tuple[int | None, float, float, float]:
    """The first bad step, the seconds of wall and of CPU time, and the peak memory in megabytes."""
    start = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, "-m", "whynan", "log", "--json", str(path)], stdout=subprocess.PIPE
    ) as child:
        assert child.stdout
        result = json.load(child.stdout)
        usage = os.wait4(child.pid, 0)[2]
    megabytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    return result["first_bad_step"], time.perf_counter() - start, usage.ru_utime + usage.ru_stime, megabytes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--trainer", choices=TRAINERS, action="append", help="may be repeated; all by default")
    options = parser.parse_args()
    has_missed = False
    for trainer in options.trainer or TRAINERS:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "train.log")
            expected = write_log(path, trainer, options.megabytes * 10**6)
            found, wall, cpu, megabytes = measure(path)
        is_met = wall < MOST_SECONDS_A_GIGABYTE * max(options.megabytes / 1000, 1) and megabytes < MOST_MEGABYTES
        verdict = f"WRONG: step {found}, not {expected}" if found != expected else "ok" if is_met else "MISSED"
        print(f"{trainer:9} {wall:.1f} s wall  {cpu:.1f} s CPU  {megabytes:.0f} MB peak  {verdict}", flush=True)
        has_missed |= verdict != "ok"
    return int(has_missed)


if __name__ == "__main__":
    sys.exit(main())
