import torch
from torch import nn
from toy_torch import train


class Net(nn.Linear):
    def forward(self, x):
        assert not torch._C._len_torch_dispatch_stack()
        return super().forward(x).sqrt()


model = Net(8, 3)
train(model, lambda step, x, y: model(x).mean())
