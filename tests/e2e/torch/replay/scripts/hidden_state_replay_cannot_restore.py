import torch.nn.functional as F
from torch import nn
from toy_torch import train

calls = 0


class Moody(nn.Linear):
    def forward(self, x):
        global calls
        calls += 1
        return super().forward(x) / (calls != 5)


model = Moody(8, 3)
train(model, lambda step, x, y: F.cross_entropy(model(x), y))
