import torch
from torch import nn
from toy_torch import train

model = nn.Linear(8, 1)
train(model, lambda step, x, y: model(x * 1e25).mean(), optimizer=torch.optim.SGD(model.parameters(), 1e-30))
