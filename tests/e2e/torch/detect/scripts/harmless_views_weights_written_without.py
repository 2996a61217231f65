import torch
import torch.nn.functional as F
from torch import nn
from toy_torch import mlp, train

model = nn.ModuleList([nn.Embedding(3, 8, padding_idx=0), mlp()])
with torch.no_grad():
    model[1][0].bias[4:8].fill_(1)
train(model, lambda step, x, y: F.cross_entropy(model[1](model[0](y) + x), y))
