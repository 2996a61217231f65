from torch import nn
from toy_torch import mlp, train

model = nn.Sequential(nn.BatchNorm1d(8), nn.Dropout(0.1), mlp())
train(model, lambda step, x, y: model(x)[y > 0].log().mean())
