import jax
import jax.numpy as jnp
from toy_jax import mlp, train


@jax.custom_vjp
def soft(x):
    return x


def backward(x, g):
    return (g * jnp.log(x),)  # guilty


soft.defvjp(lambda x: (x, x), backward)
# Up to 0.10, JAX gives the ops of a custom derivative the line of the call.
train(lambda p, x, y: soft(mlp(p, x)).mean())  # guilty
