import torch.nn.functional as F
from toy_torch import mlp, train

model = mlp()
train(model, lambda step, x, y: F.cross_entropy(model(x.log()), y))  # guilty
