import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax.training.train_state import TrainState
from toy_jax import X


class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(1)(jnp.log(nn.Dropout(0.1, deterministic=False)(nn.Dense(4)(x))))  # guilty


weights = jax.jit(Net().init)(jax.random.key(0), X)
state = TrainState.create(apply_fn=Net().apply, params=weights, tx=optax.adam(0.1))


@jax.jit
def step(state, x, key):
    differentiated = jax.value_and_grad(lambda p: state.apply_fn(p, x, rngs={"dropout": key}).mean())
    loss, gradients = differentiated(state.params)
    return state.apply_gradients(grads=gradients), {"loss": loss}


step(state, X[:8], jax.random.key(1))
