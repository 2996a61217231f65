import torch
from toy_torch import X

w = torch.zeros(8, requires_grad=True)
for step in range(300):
    loss = ((X @ w - X[:, 0]) ** 2).sum()
    loss.backward()
    w.data -= 0.1 * w.grad  # guilty
    w.grad = None
