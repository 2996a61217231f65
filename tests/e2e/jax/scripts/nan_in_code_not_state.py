import jax.numpy as jnp
from toy_jax import X, mse, train

X[43, 2] = -999
train(lambda p, x, y: mse(p, jnp.where(x == -999, jnp.nan, x), y))  # guilty
