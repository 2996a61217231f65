import torch.nn.functional as F
from toy_torch import X, mlp, train

X[8 * 7 + 4, 0] = -3e38
model = mlp(1)
train(model, lambda step, x, y: F.mse_loss(model(x)[:, 0], y.float()))  # guilty
