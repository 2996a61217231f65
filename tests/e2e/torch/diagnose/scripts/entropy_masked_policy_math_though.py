import math

from toy_torch import mlp, train

model = mlp()


def loss_of(step, x, y):
    log_p = model(x).masked_fill(x[:, :3] > 1.8, -math.inf).log_softmax(1)
    return (log_p.exp() * log_p).sum()  # guilty


train(model, loss_of)
