import torch
import torch.nn.functional as F
from toy_torch import X, mlp

model = mlp(1)
optimizer = torch.optim.SGD(model.parameters(), 1.5)
for step in range(100):
    loss = F.mse_loss(model(X), 5 * X[:, :1])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()  # guilty
