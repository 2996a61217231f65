import jax.numpy as jnp
from toy_jax import mlp, train


def loss_of(p, x, y):
    return jnp.log1p(jnp.exp(40 * mlp(p, x).astype("float16"))).astype("float32").mean()  # guilty


train(loss_of)
