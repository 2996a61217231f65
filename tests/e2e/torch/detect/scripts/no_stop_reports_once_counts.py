import torch
import torch.nn.functional as F
from torch import nn
from toy_torch import mlp, train

model = nn.Sequential(nn.Dropout(0.1), nn.BatchNorm1d(8), mlp())


def loss_of(step, x, y):
    return F.cross_entropy(model(x), y) + torch.log(torch.tensor(float(step % 4 != 1)))


train(model, loss_of)
print([float(t.sum()) for t in model.state_dict().values()], torch.rand(1))
