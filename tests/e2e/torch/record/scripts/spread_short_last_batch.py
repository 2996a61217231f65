import torch
from toy_torch import X, mlp

model = mlp(1)
optimizer = torch.optim.Adam(model.parameters())
for x, reward in torch.utils.data.DataLoader(torch.utils.data.TensorDataset(X[:33], X[:33, :1]), 8):
    advantage = reward / (reward.std() + 1e-8)  # guilty
    optimizer.zero_grad()
    (model(x) * advantage).mean().backward()
    optimizer.step()
