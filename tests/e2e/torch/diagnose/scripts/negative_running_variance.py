import torch.nn.functional as F
from torch import nn
from toy_torch import mlp, train

model = nn.Sequential(nn.BatchNorm1d(8), mlp()).eval()
model[0].running_var[2] = -1
train(model, lambda step, x, y: F.cross_entropy(model(x), y))  # guilty
