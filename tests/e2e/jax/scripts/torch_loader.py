import os
import sys

import jax
import numpy as np
from toy_jax import X, Y, mse, params

sys.path.append(os.environ["TORCH_PACKAGES"])
X[[43, 100], 2] = np.nan
records = [{"id": f"row-{at}", "x": x, "y": y} for at, (x, y) in enumerate(zip(X, Y))]
loader = __import__("torch").utils.data.DataLoader(records, 8)


@jax.jit
def take_step(p, x, y):
    loss, gradients = jax.value_and_grad(mse)(p, x, y)
    return jax.tree.map(lambda weight, gradient: weight - 0.01 * gradient, p, gradients), loss


for batch in loader:
    params, loss = take_step(params, batch["x"].numpy(), batch["y"].numpy())
    print(float(loss))
