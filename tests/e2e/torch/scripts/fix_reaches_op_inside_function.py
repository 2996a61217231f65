import torch.nn.functional as F
from toy_torch import mlp, train

model = mlp()


def loss_of(step, x, y):
    return F.normalize(model(x) * (step != 2), eps=0).mean()  # guilty


train(model, loss_of)
