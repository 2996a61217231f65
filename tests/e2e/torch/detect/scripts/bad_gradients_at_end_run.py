import torch
from toy_torch import X, mlp

model = mlp()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(5):
    (model(X) * (step != 2)).square().sum().sqrt().backward()
    if not model[0].weight.grad.isfinite().all():
        break
    optimizer.step()
