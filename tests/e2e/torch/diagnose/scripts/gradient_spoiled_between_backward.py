import torch
import torch.nn.functional as F
from toy_torch import X, Y, mlp

model = mlp()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(5):
    optimizer.zero_grad()
    (F.cross_entropy(model(X), Y) * (step != 3)).backward()
    for p in model.parameters():
        p.grad /= p.grad.norm()  # guilty
    optimizer.step()
