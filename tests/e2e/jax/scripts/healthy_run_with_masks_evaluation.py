import jax
import jax.numpy as jnp
import numpy as np
import optax
from toy_jax import X, Y, mlp, mse, train


def loss_of(p, x, y):
    print("traced")
    labels = jnp.where(x[:, :1] > 1, jnp.nan, y)
    scores = jax.nn.softmax(x + jnp.array([0.0] * 7 + [-jnp.inf]))
    return jnp.mean((mlp(p, scores) - jnp.nan_to_num(labels)) ** 2)


print(jax.jit(lambda key: jax.random.normal(key, (2,)))(jax.random.key(0)))
p = train(loss_of, optax.chain(optax.clip_by_global_norm(1), optax.adamw(1e-2)))
print(jax.jit(mse)(p, X, Y * np.nan), jax.jit(mse).lower(p, X, Y).compile()(p, X, Y), p["w2"].tolist())
