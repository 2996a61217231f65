from torch import nn
from toy_torch import train

model = nn.LSTM(8, 3)
train(model, lambda step, x, y: model(x)[0].relu().log().mean())  # guilty
