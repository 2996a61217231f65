import torch
import torch.nn.functional as F
from toy_torch import X, Y, mlp

model, scale = mlp(), 2.0**40
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(40):
    with torch.autocast("cpu", dtype=torch.float16):
        loss = F.cross_entropy(model(X), Y)
    optimizer.zero_grad()
    (loss * scale).backward()
    if all(p.grad.div_(scale).isfinite().all() for p in model.parameters()):
        optimizer.step()
    else:
        scale /= 2
    print(loss.item())
