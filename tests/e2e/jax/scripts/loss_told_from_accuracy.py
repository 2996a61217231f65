import optax
from flax import nnx
from toy_jax import batches

model = nnx.Sequential(nnx.Linear(8, 4, rngs=nnx.Rngs(0)), nnx.BatchNorm(4, rngs=nnx.Rngs(0)))
optimizer = nnx.Optimizer(model, optax.adam(0.01), wrt=nnx.Param)


@nnx.jit
def step(model, optimizer, x, y):
    def loss_of(model):
        logits = model(x)
        return ((logits - y) ** 2).mean(), (logits.argmax(1) == 0).mean()

    (loss, accuracy), gradients = nnx.value_and_grad(loss_of, has_aux=True)(model)
    optimizer.update(model, gradients)
    return accuracy, loss


print([float(step(model, optimizer, x, y)[1]) for x, y in batches(3)])
