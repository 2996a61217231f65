import torch
import torch.nn.functional as F
from toy_torch import X, Y, mlp

model = mlp()
model[0].weight.register_hook(torch.zeros_like)
optimizer = torch.optim.Adam(model.parameters(), eps=0)
compiled = torch.compile(model, backend="eager")
F.cross_entropy(compiled(X), Y).backward()
optimizer.step()  # guilty
