import torch
import torch.nn.functional as F
from torch import nn
from toy_torch import mlp, train

model, teacher = mlp(), nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 3)).half()
teacher[0].weight.data *= 1000
teacher[1].weight.data *= 1000


def loss_of(step, x, y):
    with torch.no_grad():
        target = teacher(x.half()).float().softmax(1)  # guilty
    return F.cross_entropy(model(x), target)


train(model, loss_of)
