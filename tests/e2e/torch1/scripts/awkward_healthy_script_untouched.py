import copy
import gc
import math
import pickle
import random

import torch
import torch.fx
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from toy_torch import X, batch, mlp


@torch.jit.script
def swish(x):
    return x * torch.sigmoid(F.linear(x, torch.eye(x.size(1))))


class Net(nn.Module):
    squash = torch.tanh

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.3))
        self.rnn, self.head, self.act = nn.GRU(8, 8), torch.jit.script(mlp()), torch.relu
        self.register_buffer("mask", torch.tensor([0, 0, 0, -math.inf]))

    def forward(self, x):
        self.kept = checkpoint(self.rnn.forward, self.body(x)[None])[0][0]
        return F.pad(self.head(swish(self.act(self.squash(self.kept)))), (0, 1)) + self.mask


class Tagged(torch.Tensor):
    pass


print(pickle.loads(pickle.dumps([torch.relu, F.gelu, F.softplus]))[0](X[0]), copy.deepcopy(torch.exp)(X[0]))
print(torch.fx.symbolic_trace(lambda x: torch.relu(x) + 1).code, torch.jit.trace(mlp(), X)(X).sum())
print(type(torch.exp(X.as_subclass(Tagged).data.T[0] * 2)), torch.tensor([X[0, 0], X[0, 1]]))
model = Net()
optimizer = torch.optim.Adam(model.parameters(), 1e-2)
schedule = torch.optim.lr_scheduler.StepLR(optimizer, 5)


def live_tensors():
    return sum(type(each) is torch.Tensor for each in gc.get_objects())


total = 0
for step in range(30):
    x, y = batch(step)
    loss = F.cross_entropy(model(x), y) * random.random()
    optimizer.zero_grad()
    loss.backward(torch.tensor(math.inf if step == 4 else 1.0))
    if all(weight.grad.isfinite().all() for weight in model.parameters()):
        optimizer.step()
    schedule.step()
    total += loss
    print(loss.item(), torch.rand(1))
    if step == 9:
        early = live_tensors()
print(live_tensors() - early)
