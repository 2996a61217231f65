import torch.nn.functional as F
from toy_torch import X, mlp, train

model, X[24:32, 3] = mlp(), 1
train(model, lambda step, x, y: F.cross_entropy(model((x - x.mean(0)) / x.std(0)), y))  # guilty
