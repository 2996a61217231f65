import resource
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from toy_jax import batches


def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10


@partial(jax.jit, donate_argnums=0)
def step(p, x):
    loss, gradient = jax.value_and_grad(lambda w: jnp.mean((x @ w[:8, :8]) ** 2))(p)
    return p - 0.01 * gradient, loss


weights = jnp.ones((3600, 3600)).block_until_ready()
before = peak()
for number, (x, y) in enumerate(batches(4)):
    old, (weights, loss) = weights, step(weights, x * (np.nan if number == 3 else 1))
    if loss.block_until_ready() > 0 and number == 2:
        print([peak() - before, int(old.is_deleted())])
