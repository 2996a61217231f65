import math

import torch
import torch.nn.functional as F
from toy_torch import mlp, train

saved = mlp().state_dict()
saved["2.weight"][1, 1] = math.nan
torch.save(saved, "old.pt")
model = mlp()
model.load_state_dict(torch.load("old.pt"))  # guilty
train(model, lambda step, x, y: F.cross_entropy(model(x), y))
