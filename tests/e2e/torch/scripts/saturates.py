import torch
from toy_torch import mlp, train

model = mlp()


def loss_of(step, x, y):
    with torch.autocast("cpu", torch.bfloat16):
        out = model(x)
        surprise = -(1 - (out + 8 * (step >= 3)).sigmoid()).log()  # guilty
    return surprise.float().mean()


train(model, loss_of, 6)
