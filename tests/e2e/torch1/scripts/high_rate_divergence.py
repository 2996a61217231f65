import torch
import torch.nn.functional as F
from torch import nn
from toy_torch import train

model = nn.Linear(8, 8)
train(model, lambda step, x, y: F.mse_loss(model(x), x), 200, torch.optim.SGD(model.parameters(), 30))
