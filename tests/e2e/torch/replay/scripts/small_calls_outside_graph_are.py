import torch
import torch.nn.functional as F
from toy_torch import mlp, train

model, weights = mlp(), torch.ones(200, 4)
weights[77] = 0


def loss_of(step, x, y):
    shares = [weights[row] / weights[row].sum() for row in range(step * 8, step * 8 + 8)]  # guilty
    return F.cross_entropy(model(x * torch.stack(shares)[:, :1]), y)


train(model, loss_of)
