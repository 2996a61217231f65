import torch
import torch.nn.functional as F
from toy_torch import mlp, train

rows, model = torch.ones(1_100_000, 8), mlp()
rows[26] = 0


def loss_of(step, x, y):
    logs = rows[step * 8 : step * 8 + 8].log()  # guilty
    return F.cross_entropy(model(logs), y)


train(model, loss_of)
