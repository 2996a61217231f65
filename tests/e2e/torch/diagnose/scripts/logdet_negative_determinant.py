import torch
from torch import nn
from toy_torch import train

model = nn.Linear(8, 8)
model.weight.data = torch.diag(torch.tensor([0.025] + [1.0] * 7))
train(model, lambda step, x, y: model.weight[0, 0] * 1e3 + torch.logdet(model.weight))  # guilty
