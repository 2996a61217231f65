"""A regression with missing labels, as NumPy arrays. A script imports it, and FAULT spoils it."""

import os

import numpy as np

FAULT = os.environ["FAULT"]
rng = np.random.RandomState(0)
X = rng.normal(size=(6, 8, 200)).astype("float32")
Y = rng.uniform(0.2, 0.8, size=(6, 8, 2)).astype("float32")
# So large that the first update, which moves each by the rate, hardly changes their norm.
FIRST = rng.normal(0, 0.02, size=(200, 2)).astype("float32"), rng.normal(0, 3, size=(50, 50)).astype("float32")
RATE = 1.0 if FAULT == "rate" else 1e-3
DECAY = float("nan") if FAULT == "average" else 0.9
Y[:, 3, 0] = np.nan
if FAULT == "swallowed":
    X[2, 3, 7] = np.inf
if FAULT == "masked":
    Y[2, 3] = np.nan
if FAULT == "rate":
    X = (np.abs(X) + 4) * 2
    FIRST = FIRST[0] / 10 - 0.002, FIRST[1]


def loss_of(ops, weights, x, y):
    """`ops` has the framework's functions."""
    out = ops.matmul(x, weights[0]) + 1e-9 * ops.sum(weights[1])
    if FAULT == "rate":
        return ops.mean((ops.exp(out) - 2) ** 2)
    chance = ops.sigmoid(out)
    is_missing, zeros = ops.isnan(y), ops.zeros_like(y)
    errors = (chance - ops.where(is_missing, zeros, y)) * ops.where(is_missing, zeros, zeros + 1)
    return ops.mean(ops.sqrt(ops.sum(errors * errors, 1))) - 0.01 * ops.mean(ops.log(chance * (1 - chance)))
