import torch
import torch.nn.functional as F
from toy_torch import X, Y, mlp

model = mlp(1)
optimizer = torch.optim.Adam(model.parameters(), 5.0)
for step in range(9):
    optimizer.zero_grad()
    F.poisson_nll_loss(model(X)[:, 0], 20 + Y.float()).backward()
    optimizer.step()  # guilty
