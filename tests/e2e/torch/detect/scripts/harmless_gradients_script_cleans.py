import torch
from toy_torch import X, mlp

model = mlp()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(40):
    optimizer.zero_grad()
    model(X).relu().sqrt().mul(0.1).sum(1).sqrt().mean().backward()
    model(X).mul(0).sqrt().mean().backward()
    for p in model.parameters():
        p.grad.nan_to_num_(0, 0, 0)
    optimizer.step()
print(model(X).sum().item())
