import torch
import torch.nn.functional as F
from torch import nn
from toy_torch import train

torch.use_deterministic_algorithms(True)


class Padded(nn.Linear):
    def forward(self, x):
        padded = torch.empty(len(x), 10)  # guilty
        padded[:, :8] = x
        return super().forward(padded)


model = Padded(10, 3)
train(model, lambda step, x, y: F.cross_entropy(model(x), y))
