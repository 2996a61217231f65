import torch
import torch.nn.functional as F
from toy_torch import mlp, train

model = mlp()


def loss_of(step, x, y):
    return F.smooth_l1_loss(model(x), torch.log(x[:, :3].abs() * (torch.arange(8) + step % 3 > 0)[:, None]))


train(model, loss_of)
