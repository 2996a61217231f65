import torch
from torch import nn
from toy_torch import train

model = nn.ModuleList([nn.Embedding(3, 4, sparse=True), nn.LazyLinear(4), nn.Linear(8, 1, dtype=torch.cfloat)])


def loss_of(step, x, y):
    return (model[0](y) * model[1](x)).mean() + model[2](x.cfloat()).abs().mean()


train(model, loss_of, optimizer=torch.optim.SGD(model.parameters(), 0.1))
