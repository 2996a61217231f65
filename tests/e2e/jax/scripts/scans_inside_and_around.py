import jax
import jax.numpy as jnp
import numpy as np
from toy_jax import X, mlp, params

X[44] = X[45]


def loss_of(p, x):
    def add_distance(total, pair):
        return total + jnp.sqrt(jnp.sum((mlp(p, pair[0]) - mlp(p, pair[1])) ** 2)), None  # guilty

    return jax.lax.scan(add_distance, 0.0, x.reshape(2, 2, 8))[0]


def step(p, x):
    loss, gradients = jax.value_and_grad(loss_of)(p, x)
    return jax.tree.map(lambda weight, gradient: weight - 0.01 * gradient, p, gradients), loss


epoch = jax.jit(lambda p, xs: jax.lax.scan(step, p, xs))
try:
    for xs in X[32:].reshape(-1, 2, 4, 8):
        params, losses = epoch(params, xs)
        np.save("latest.npy", params["w1"])
finally:
    np.save("final.npy", params["w1"])
