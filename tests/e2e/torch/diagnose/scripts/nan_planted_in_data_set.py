import math

import torch.nn.functional as F
from torch import nn
from toy_torch import X, train

X[8 * 9 + 5, 2] = math.nan
model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Linear(16, 3))
train(model, lambda step, x, y: F.cross_entropy(model(x), y))  # guilty
