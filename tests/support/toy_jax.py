# A small task that scripts import, or that goes before a script given as text.
import os
import sys

os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=2"
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax

rng = np.random.RandomState(0)
X = rng.normal(size=(128, 8)).astype("float32")
Y = X[:, :1] + 2
params = {name: jnp.asarray(rng.normal(0, 0.3, (8, size)), "float32") for name, size in (("w1", 8), ("w2", 1))}


def mlp(p, x):
    return jnp.tanh(x @ p["w1"]) @ p["w2"]


def mse(p, x, y):
    return jnp.mean((mlp(p, x) - y) ** 2)


def batches(steps=12):
    return ((X[step % 16 * 8 :][:8], Y[step % 16 * 8 :][:8]) for step in range(steps))


def train(loss_of, optimizer=optax.adam(1e-2), steps=12):
    @partial(jax.jit, donate_argnums=(0, 1))
    def step(p, slots, x, y):
        loss, gradients = jax.value_and_grad(loss_of)(p, x, y)
        updates, slots = optimizer.update(gradients, slots, p)
        return optax.apply_updates(p, updates), slots, loss

    p = jax.tree.map(jnp.copy, params)
    slots = optimizer.init(p)
    for x, y in batches(steps):
        p, slots, loss = step(p, slots, x, y)
        print(repr(float(loss)))
    return p
