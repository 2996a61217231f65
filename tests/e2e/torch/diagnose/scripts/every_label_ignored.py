import torch.nn.functional as F
from toy_torch import Y, mlp, train

Y[40:48] = -100
model = mlp()
train(model, lambda step, x, y: F.cross_entropy(model(x), y))  # guilty
