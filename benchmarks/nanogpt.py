"""The final loss of a small nanoGPT that meets a fault: left alone, clipped, with a skip-step rule, and healed.

    python benchmarks/nanogpt.py CHECKOUT [--seeds 3]

CHECKOUT is a clone of karpathy/nanoGPT. It is copied, and trained on the text of Python's own library.
"""

import argparse
import os
import pickle
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

OPTIONS = [
    "--dataset=text",
    "--device=cpu",
    "--dtype=float32",
    "--compile=False",
    "--n_layer=2",
    "--n_head=2",
    "--n_embd=48",
    "--block_size=32",
    "--batch_size=16",
    "--gradient_accumulation_steps=1",
    "--max_iters=500",
    "--eval_interval=500",
    "--eval_iters=20",
    "--log_interval=100",
    "--lr_decay_iters=500",
    "--min_lr=0.001",
]
SOUND = ["--learning_rate=0.01", "--warmup_iters=50"]
FAULTS = {"no fault": SOUND, "warm-up to 3": ["--learning_rate=3.0", "--warmup_iters=480"], "poisoned batch": SOUND}
# One sequence of update 200 has a weight in the loss that is a million times too large.
POISON = """
            weights = torch.ones(batch_size)
            weights[0] = 1e6 if iter_num == 200 else 1
            losses = torch.nn.functional.cross_entropy(logits.transpose(1, 2), Y, reduction="none")
            loss = (losses.mean(1) * weights).mean()
"""
# The rule of OLMo-core's SkipStepOptimizer, at its defaults: 6 standard deviations above the last 128 steps.
SKIP_STEP = """
    now = np.array([loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), math.inf).item()])
    past = globals().setdefault("past", [])
    if len(past) >= 64 and (now > np.mean(past[-128:], 0) + 6 * np.std(past[-128:], 0)).any():
        optimizer.zero_grad()
    past.append(now)
"""
WAYS = ("plain", "clipping", "skip-step", "--heal")


def prepare(checkout, folder):
    shutil.copytree(checkout, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".git", "data"))
    sources = sorted(Path(os.__file__).parent.glob("[a-e]*.py"))
    tokens = np.frombuffer(b"".join(path.read_bytes() for path in sources), np.uint8).clip(0, 127).astype(np.uint16)
    (data := folder / "data" / "text").mkdir(parents=True)
    tokens[:-50_000].tofile(data / "train.bin")
    tokens[-50_000:].tofile(data / "val.bin")
    (data / "meta.pkl").write_bytes(pickle.dumps({"vocab_size": 128}))


def final_loss(folder, fault, way, seed):
    source = (folder / "train.py").read_text().replace("1337 + seed_offset", str(seed))
    if fault == "poisoned batch":
        source = source.replace("\n            loss = loss / gradient", f"{POISON}            loss = loss / gradient")
    if way == "skip-step":
        source = source.replace("\n    scaler.step(", f"{SKIP_STEP}    scaler.step(")
    (folder / "trial.py").write_text(source)
    prefix = [sys.executable, "-m", "whynan", "run", "--heal", "--"] if way == "--heal" else []
    command = [*prefix, sys.executable, "trial.py", *OPTIONS, *FAULTS[fault], f"--grad_clip={float(way == 'clipping')}"]
    done = subprocess.run(
        command, cwd=folder, env={**os.environ, "OMP_NUM_THREADS": "1"}, capture_output=True, text=True
    )
    print(
        *(line for line in done.stderr.splitlines() if line.startswith("whynan: heal")),
        sep="\n",
        end="",
        file=sys.stderr,
    )
    return float(next(iter(re.findall(r"step 500: .* val loss (\S+)", done.stdout)), "nan"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        prepare(options.checkout, folder := Path(scratch))
        for fault in FAULTS:
            for way in WAYS if fault != "no fault" else WAYS[:1]:
                losses = [final_loss(folder, fault, way, seed) for seed in range(options.seeds)]
                each = ", ".join(f"{loss:.3g}" for loss in losses)
                print(f"{fault}, {way}: median {statistics.median(losses):.3g} ({each})", flush=True)


if __name__ == "__main__":
    main()
