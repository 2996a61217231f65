import torch
import torch.nn.functional as F
from toy_torch import mlp, train

model = mlp(1)


def loss_of(step, x, y):
    return F.mse_loss(model(x * 300 + 1000)[:, 0], y * 1e4)


train(model, loss_of, 50, torch.optim.SGD(model.parameters(), 0.01))
