import equinox as eqx
import jax
import jax.numpy as jnp
from toy_jax import X


@eqx.filter_jit
def step(model, x):
    def loss_of(model):
        return jnp.log(jax.vmap(model)(x)).mean()  # guilty

    loss, gradients = eqx.filter_value_and_grad(loss_of)(model)
    return eqx.apply_updates(model, jax.tree.map(lambda g: -0.1 * g, gradients)), loss


step(eqx.nn.MLP(8, 4, 8, 1, key=jax.random.key(0)), X[:8])
