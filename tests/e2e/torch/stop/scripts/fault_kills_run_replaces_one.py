import torch
import torch.nn.functional as F
from toy_torch import batch, mlp

model = mlp()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(300):
    x, y = batch(step)
    out = model(x)
    loss = F.cross_entropy(out, y if step != 3 else y * 0 - 100)
    if step == 8:
        loss = loss + (out - out.detach()).square().sum().sqrt()  # guilty
    if step < 8 and loss.isnan():
        continue
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
