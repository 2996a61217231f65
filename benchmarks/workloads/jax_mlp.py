from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import timing

jax.config.update("jax_debug_nans", timing.WAY == "peer")
inputs = np.random.rand(2048, 256).astype("float32")
optimizer = optax.adam(1e-5)
weights = [jnp.asarray(np.random.randn(256, 256) / 16, jnp.float32) for _ in range(8)]
state = weights, optimizer.init(weights)


def loss_of(weights, x):
    for weight in weights:
        x = jax.nn.gelu(x @ weight)
    return jnp.mean(x**2)


@partial(jax.jit, donate_argnums=0)
def train_step(state, x):
    loss, gradients = jax.value_and_grad(loss_of)(state[0], x)
    updates, slots = optimizer.update(gradients, state[1])
    return (optax.apply_updates(state[0], updates), slots), loss


def step():
    global state
    state, loss = train_step(state, inputs)
    float(loss)


timing.run(step)
