import torch.nn.functional as F
from toy_torch import mlp, train

model = mlp(8)
train(model, lambda step, x, y: F.poisson_nll_loss(model(x), x.abs(), log_input=False))  # guilty
