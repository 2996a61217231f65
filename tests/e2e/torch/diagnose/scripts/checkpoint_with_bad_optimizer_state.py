import math

import torch
import torch.nn.functional as F
from toy_torch import X, Y, mlp

model = mlp()
optimizer = torch.optim.Adam(model.parameters())
weight = model[0].weight
optimizer.state[weight] = {
    "step": torch.tensor(9.0),
    "exp_avg": weight.detach() * math.nan,
    "exp_avg_sq": torch.ones_like(weight),
}
F.cross_entropy(model(X), Y).backward()
optimizer.step()  # guilty
