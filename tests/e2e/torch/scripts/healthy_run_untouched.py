import torch
import torch.nn.functional as F
from torch import nn
from toy_torch import X, mlp, train


class Tagged(torch.Tensor):
    pass


model = nn.Sequential(nn.BatchNorm1d(8), nn.Dropout(0.1), mlp())


def loss_of(step, x, y):
    with torch.autocast("cpu", torch.bfloat16):
        return F.cross_entropy(model(x)[y > 0], y[y > 0])


torch.set_default_device("cpu")
train(model, loss_of, 3)
torch.set_default_device(None)
train(model, loss_of, 3)
print(torch.tensor([X[0, 0], X[1][1], X.as_subclass(Tagged)[2, 2], nn.Parameter(X[3, 3])]))
