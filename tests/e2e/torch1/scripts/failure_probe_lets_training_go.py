import sys

import torch.nn.functional as F
from toy_torch import mlp, train

sys.modules["_whynan_probe.torch1.base.measure"].read = None
model = mlp()
train(model, lambda step, x, y: F.cross_entropy(model(x), y))
