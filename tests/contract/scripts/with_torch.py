import os

import torch
from toy_torch import X, batch, mlp

fault, model = os.environ["FAULT"], mlp(1)
if fault == "sample":
    X.numpy()[43, 2] = float("nan")
if fault == "singularity":
    X[44] = X[45]
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for step in range(12):
    out = model(batch(step)[0])
    loss = (out[::2] - out[1::2]).pow(2).sum(1).sqrt().mean()  # guilty
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(loss.item())
    if step % 4 == 3:
        torch.save(model.state_dict(), "checkpoint")
        print("saved")
