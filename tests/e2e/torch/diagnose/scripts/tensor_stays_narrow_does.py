import torch
from toy_torch import mlp, train

model = mlp()


def loss_of(step, x, y):
    total = torch.FloatTensor(8, 3).zero_()
    total += (model(x) + (200 if step == 4 else 0)).exp()  # guilty
    return total.log().mean()


train(model, loss_of)
