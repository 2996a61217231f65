import os
import signal

import torch
from torch import nn
from toy_torch import train


class Net(nn.Linear):
    def forward(self, x):
        if self.weight.dtype == torch.float64:
            os.kill(os.getpid(), signal.SIGUSR1)
        return (super().forward(x) * 0).abs().sqrt()


def preempted(number, frame):
    raise TimeoutError(model.weight.dtype)


signal.signal(signal.SIGUSR1, preempted)
model = Net(8, 3)
try:
    train(model, lambda step, x, y: model(x).sum())
except TimeoutError as error:
    print(error)
