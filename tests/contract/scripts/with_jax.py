import os
import pickle

import jax
import jax.numpy as jnp
from toy_jax import X, batches, mlp, params

fault = os.environ["FAULT"]
if fault == "sample":
    X[43, 2] = float("nan")
if fault == "singularity":
    X[44] = X[45]


def loss_of(p, x):
    out = mlp(p, x)
    return jnp.sqrt(jnp.sum((out[::2] - out[1::2]) ** 2, 1)).mean()  # guilty


@jax.jit
def take_step(p, x):
    loss, gradients = jax.value_and_grad(loss_of)(p, x)
    return jax.tree.map(lambda weight, gradient: weight - 0.01 * gradient, p, gradients), loss


for step, (x, _) in enumerate(batches()):
    params, loss = take_step(params, x)
    print(float(loss))
    if step % 4 == 3:
        with open("checkpoint", "wb") as file:
            pickle.dump(jax.device_get(params), file)
        print("saved")
