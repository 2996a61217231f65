from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
from field_task import DECAY, FIRST, RATE, X, Y, loss_of

ops, optimizer = SimpleNamespace(**vars(jnp), sigmoid=jax.nn.sigmoid), optax.adam(RATE)
average = weights = [jnp.asarray(each) for each in FIRST]
slots = optimizer.init(weights)


@jax.jit
def take_step(weights, slots, x, y):
    loss, gradients = jax.value_and_grad(lambda weights: loss_of(ops, weights, x, y))(weights)
    updates, slots = optimizer.update(gradients, slots, weights)
    return optax.apply_updates(weights, updates), slots, loss


for step in range(6):
    weights, slots, loss = take_step(weights, slots, X[step], Y[step])
    average = [DECAY * kept + 0.1 * weight for kept, weight in zip(average, weights)]
    if step % 2:
        np.savez("average.npz", *average)
        print("saved")
