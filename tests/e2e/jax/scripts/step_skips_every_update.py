import jax.numpy as jnp
import optax
from toy_jax import mlp, train


def loss_of(p, x, y):
    return jnp.sqrt(jnp.sum((mlp(p, x) - mlp(p, x)) ** 2))  # guilty


train(loss_of, optax.apply_if_finite(optax.sgd(0.1), 999), 42)
