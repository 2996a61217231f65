import torch
import torch.nn.functional as F
from toy_torch import mlp, train

model, centres = mlp(), torch.zeros(3, 3)


def loss_of(step, x, y):
    global centres
    h, members = model(x), F.one_hot(y, 3).float()
    loss = (h - centres[y]).square().mean()
    centres = 0.9 * centres + 0.1 * (members.T @ h.detach()) / members.sum(0)[:, None]  # guilty
    return loss


train(model, loss_of)
