import torch
import torch.nn.functional as F
from toy_torch import X, mlp, train

teacher, model = mlp(), mlp()
with torch.no_grad():
    labels = teacher(X) * (torch.arange(256) != 70)[:, None]


def loss_of(step, x, y):
    wanted = labels[step * 8 :][:8]
    return F.mse_loss(model(x), wanted / wanted.norm(dim=1, keepdim=True))  # guilty


train(model, loss_of)
