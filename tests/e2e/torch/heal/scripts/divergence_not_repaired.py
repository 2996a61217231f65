import torch
from torch import nn
from toy_torch import train

model = nn.Linear(8, 1)
train(model, lambda step, x, y: model(x * 9).square().mean(), 200, torch.optim.SGD(model.parameters(), 1))
