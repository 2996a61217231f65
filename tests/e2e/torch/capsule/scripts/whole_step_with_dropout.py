from torch import nn
from toy_torch import train

model = nn.Sequential(nn.Unflatten(1, (2, 4)), nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.Dropout(0.5))
train(model, lambda step, x, y: model(x).mT[:, 1:].square().sqrt().mean())
