import torch
import torch.nn.functional as F
from toy_torch import X, Y, mlp

X[:, 3] = 0
model = mlp()
F.cross_entropy(model(X), Y).backward()
with torch.no_grad():
    for p in model.parameters():
        p -= 0.01 * (p.grad / (p.grad**2).sqrt())  # guilty
torch.save(model.state_dict(), "model.pt")
