import math

import torch.nn.functional as F
from toy_torch import mlp, train

model = mlp()
model[2].bias.data[1] = math.nan
train(model, lambda step, x, y: F.cross_entropy(model(x), y))
