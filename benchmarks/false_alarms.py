"""How many healthy runs are accused. Their losses leap, drift and swing on purpose.

    python benchmarks/false_alarms.py [--seeds 16] [--gans CHECKOUT] [KIND ...]

Stable-Baselines3's algorithms are run too if it is installed. CHECKOUT is a clone of eriklindernoren/PyTorch-GAN, whose
scripts get scikit-learn's digits in place of MNIST. Those two kinds take a quarter of the seeds.
"""

import argparse
import contextlib
import importlib.util
import io
import json
import runpy
import sys
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn

from whynan.probe import startup
from whynan.probe.core.base.patcher import Patcher
from whynan.probe.core.base.settings import Settings

STEPS = 400


def mlp(inputs=8, outputs=4):
    return nn.Sequential(nn.Linear(inputs, 32), nn.ReLU(), nn.Linear(32, outputs))


def fit(loss_of, model=None, schedule=None, accumulate=1, rate=1e-2):
    model = model or mlp()
    optimizer = torch.optim.Adam(model.parameters(), rate)
    schedule = schedule and schedule(optimizer)
    for step in range(STEPS):
        loss_of(model, torch.randn(32, 8), step).backward()
        if step % accumulate == accumulate - 1:
            optimizer.step()
            optimizer.zero_grad()
            schedule and schedule.step()


def classify(model, x, step, noise=0.0, shift=0):
    labels = (x[:, :4].argmax(1) + shift) % 4
    return F.cross_entropy(model(x), torch.where(torch.rand(32) < noise, torch.randint(4, (32,)), labels))


def regress(model, x, step, scale=1.0, noise=0.05):
    return F.mse_loss(model(x), scale * x[:, :4] + noise * torch.randn(32, 4))


def heavy_tails(model, x, step):
    return F.mse_loss(model(x), x[:, :4] + 0.05 * torch.distributions.StudentT(1.5).sample((32, 4)))


def annealed_vae(model, x, step):
    mean, log_variance = model[0](x).chunk(2, 1)
    rebuilt = model[1](mean + (log_variance / 2).exp() * torch.randn_like(mean))
    divergence = (mean.square() + log_variance.exp() - log_variance - 1).mean()
    return F.mse_loss(rebuilt, x) + min(1, max(0, step - 100) / 100) * divergence


def policy_gradient(model, x, step):
    policy = torch.distributions.Categorical(logits=model(x))
    action = policy.sample()
    reward = x.gather(1, action[:, None])[:, 0]
    return -(policy.log_prob(action) * (reward - reward.mean())).mean()


def bootstrapped_values(model, x, step):
    with torch.no_grad():
        target = 1 + x[:, :4].tanh() + 0.99 * model(torch.randn(32, 8)).amax(1, keepdim=True)
    return F.mse_loss(model(x), target)


def sweep():
    for rate in (1e-2, 1e-6):
        fit(classify, rate=rate)


SMALL = {
    "classifier": partial(fit, classify),
    "accumulation": partial(fit, classify, accumulate=4),
    "restarts": partial(fit, regress, schedule=partial(torch.optim.lr_scheduler.CosineAnnealingWarmRestarts, T_0=100)),
    "heavy tails": partial(fit, heavy_tails),
    "new labels": partial(fit, lambda model, x, step: classify(model, x, step, shift=step // 200)),
    "noisy labels": partial(fit, lambda model, x, step: classify(model, x, step, noise=step >= 200)),
    "curriculum": partial(
        fit, lambda model, x, step: regress(model, x, step, 1 + step // 50, 0.05 * 2 ** (step // 50))
    ),
    "new term": partial(fit, lambda model, x, step: regress(model, x, step) + (step >= 200) * model(x).square().mean()),
    "annealed VAE": lambda: fit(annealed_vae, nn.ModuleList([mlp(8, 16), mlp(8, 8)])),
    "policy gradient": partial(fit, policy_gradient),
    "bootstrapped values": partial(fit, bootstrapped_values),
    "sweep": sweep,
}


def baselines(name, task, steps, **options):
    algorithm = getattr(importlib.import_module("stable_baselines3"), name)
    algorithm("MlpPolicy", task, seed=torch.initial_seed(), device="cpu", **options).learn(steps)


def gan(checkout, name):
    from sklearn.datasets import load_digits

    images = torch.tensor(load_digits().images, dtype=torch.float32)[:, None] / 8 - 1
    digits = torch.utils.data.TensorDataset(images, torch.zeros(len(images)))
    script = checkout / "implementations" / name / f"{name}.py"
    arguments = [str(script), "--img_size=8", "--n_epochs=8", "--batch_size=32"]
    with mock.patch("torchvision.datasets.MNIST", lambda *_, **__: digits), mock.patch("sys.argv", arguments):
        runpy.run_path(str(script))


def accusation(train, seed):
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, "a", "b")).mkdir(parents=True)
        patcher = Patcher(is_temporary=True)
        torch.manual_seed(seed)
        startup.start(Settings(scratch), patcher)
        with contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()):
            train()
        patcher.leave(None)
        (evidence,) = (json.loads(path.read_text()) for path in Path(scratch).glob("*.evidence.json"))
    return evidence["failure"]["traceback"] if evidence["failure"] else (evidence["finding"] or {}).get("summary")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*")
    parser.add_argument("--seeds", type=int, default=16)
    parser.add_argument("--gans", type=lambda path: Path(path).resolve())
    options, real = parser.parse_args(), {}
    if importlib.util.find_spec("stable_baselines3"):
        real["PPO"] = partial(baselines, "PPO", "CartPole-v1", 2048, n_steps=256)
        real["A2C"] = partial(baselines, "A2C", "CartPole-v1", 2000)
        real["DQN"] = partial(baselines, "DQN", "CartPole-v1", 2500, target_update_interval=100, learning_rate=1e-3)
        real["SAC"] = partial(baselines, "SAC", "Pendulum-v1", 400, batch_size=32)
    real.update({name: partial(gan, options.gans, name) for name in ("gan", "wgan", "aae")} if options.gans else {})
    torch.set_num_threads(1)
    runs = accused = 0
    for kind, train in {**SMALL, **real}.items():
        for seed in range(options.seeds // (4 if kind in real else 1)) if kind in (options.kinds or [kind]) else ():
            runs += 1
            if found := accusation(train, seed):
                accused += 1
                print(f"{kind}, seed {seed}: {found}", flush=True)
        print(kind, file=sys.stderr, flush=True)
    print(f"{accused} of {runs} healthy runs were accused")


if __name__ == "__main__":
    main()
