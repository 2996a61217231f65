import math

from toy_torch import mlp, train

model = mlp(8)


def loss_of(step, x, y):
    bias = (x < -1) * -math.inf  # guilty
    return (model(x) + bias).softmax(1)[:, 0].mean()


train(model, loss_of)
