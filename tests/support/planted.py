"""Plant a fault of a known cause at a random place in a random model, and check the verdict.

    python tests/support/planted.py COUNT [FIRST_SEED]

Prints each miss, then the tally as JSON. All trials share one process, as a notebook's cells do.
"""

import collections
import contextlib
import json
import math
import random
import sys
import tempfile
from pathlib import Path

import standin
import torch
import torch.nn.functional as F
from torch import nn

from whynan.probe import startup
from whynan.probe.core.base.patcher import Halt, Patcher
from whynan.probe.core.base.settings import Settings
from whynan.probe.core.base.stop_policy import AT_FINDING

CAUSES = ("healthy", "data", "math", "precision", "divergence", "state", "backend", "hardware")
ACTIVATIONS = {"relu": nn.ReLU, "tanh": nn.Tanh, "gelu": nn.GELU, "silu": nn.SiLU}
# By cause and op.
FAULTS = {
    "math": {
        "log": lambda h: (h - h.mean()).log(),
        "sqrt": lambda h: h + (h - h.detach()).square().sum().sqrt(),
        "div": lambda h: h / (h - h.amax(1, keepdim=True)),
        "acos": lambda h: (h.abs() + 1.5).acos(),
        "rsqrt": lambda h: (-h.abs() - 1).rsqrt(),
    },
    "precision": {
        "exp": lambda h: (h.half().tanh() + 13).exp().log().float() - 13,
        "mul": lambda h: ((h.half().abs() + 400) * 400 / 400).float() - 400,
        "sum": lambda h: h + (h.half().tanh() + 2e4).sum(1, keepdim=True).log().float(),
    },
}
kernel_fault = None
DEVICE = standin.install(lambda *call: kernel_fault and kernel_fault(*call))


class Trial:
    def __init__(self, seed):
        self.seed, self.cause, choose = seed, CAUSES[seed % len(CAUSES)], random.Random(seed)
        self.width, self.size = choose.choice([8, 16, 24]), choose.choice([6, 12, 32])
        kinds = [choose.choice(list(ACTIVATIONS)) for _ in range(choose.randint(1, 4))]
        extras = [lambda: nn.LayerNorm(self.width), lambda: nn.BatchNorm1d(self.width), lambda: nn.Dropout(0.1)]
        # Normalised or saturating layers keep a high rate from blowing anything up.
        kinds, extras = (["relu"] * len(kinds), []) if self.cause == "divergence" else (kinds, extras)
        self.blocks = [(kind, choose.choice([*extras, nn.Identity])) for kind in kinds]
        self.step, self.place = choose.randint(0, 9), choose.randrange(len(kinds))
        self.sample, self.bad = choose.randrange(self.size), choose.choice([math.nan, math.inf])
        self.optimizer = "SGD" if self.cause == "divergence" else choose.choice(["SGD", "Adam", "AdamW", "RMSprop"])
        self.op = choose.choice(list(FAULTS[self.cause])) if self.cause in FAULTS else None
        if self.cause in ("backend", "hardware"):
            self.op = choose.choice(["addmm", "mm", kinds[self.place]])
        self.now = self.kernel_calls = 0

    def strike(self, name, inputs, outputs):
        if name == self.op and self.now >= self.step:
            self.kernel_calls += 1
            if self.cause == "backend" or self.kernel_calls % 11 == 1:
                outputs[0][0] = math.nan

    def train(self):
        global kernel_fault
        torch.manual_seed(self.seed)
        on_device = self.cause in ("backend", "hardware")
        device, kernel_fault = (DEVICE, self.strike) if on_device else ("cpu", None)
        blocks = [
            nn.Sequential(nn.Linear(self.width if at else 5, self.width), extra(), ACTIVATIONS[kind]())
            for at, (kind, extra) in enumerate(self.blocks)
        ]
        model = nn.ModuleList([*blocks, nn.Linear(self.width, 1)]).to(device)
        optimizer = getattr(torch.optim, self.optimizer)(model.parameters(), 1e-3)
        for step in range(300 if self.cause == "divergence" else 14):
            self.now = step
            is_due, h = self.now == self.step, torch.randn(self.size, 5)
            target = h.sum(1, keepdim=True)
            if is_due and self.cause == "data":
                h.numpy()[self.sample, 2] = self.bad
            elif is_due and self.cause == "state":
                model[self.place][0].weight.detach().numpy()[1, 1] = math.nan
            elif self.now >= self.step and self.cause == "divergence":
                optimizer.param_groups[0]["lr"] *= 2
            h = h.to(device)
            for at, layer in enumerate(model):
                h = layer(h)
                if is_due and at == self.place and self.cause in FAULTS:
                    h = FAULTS[self.cause][self.op](h)
            loss = F.mse_loss(h, target.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        return [*(tensor.tolist() for tensor in model.state_dict().values()), torch.rand(1).item()]

    def watched(self):
        result, patcher = None, Patcher(is_temporary=True)
        with tempfile.TemporaryDirectory() as folder:
            startup.start(Settings(folder, stop=AT_FINDING), patcher)
            with contextlib.suppress(Halt):
                result = self.train()
            patcher.leave(None)
            (evidence,) = (json.loads(path.read_text()) for path in Path(folder).glob("*.evidence.json"))
        return result, evidence

    def miss(self):
        result, evidence = self.watched()
        found = evidence["finding"]
        if evidence["failure"]:
            return evidence["failure"]["traceback"]
        if self.cause == "healthy":
            return None if found is None and result == self.train() else "the run was changed or accused"
        if found is None:
            return "no finding"
        is_right = found["cause"] == self.cause and self.op in (None, found["op"])
        is_right = is_right and (self.cause == "divergence" or found["step"] == self.step)
        is_right = is_right and (self.cause != "data" or found["samples"] == [self.sample])
        return None if is_right else f"{found['cause']} ({found['confidence']}) at {found['step']}: {found['summary']}"


def main(count, first=0):
    tally = collections.defaultdict(lambda: [0, 0])
    for trial in map(Trial, range(int(first), int(first) + int(count))):
        miss = trial.miss()
        if miss:
            print(f"seed {trial.seed}, {trial.cause} by {trial.op} at step {trial.step}: {miss}", flush=True)
        tally[trial.cause][0] += not miss
        tally[trial.cause][1] += 1
    print(json.dumps(tally))


if __name__ == "__main__":
    main(*sys.argv[1:])
