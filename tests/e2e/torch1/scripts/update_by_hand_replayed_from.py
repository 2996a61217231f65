import torch
from toy_torch import X

w = torch.ones(8, requires_grad=True)
for step in range(6):
    (X[step] * w * (step != 3)).abs().pow(0.5).sum().backward()  # guilty
    w.data -= 0.01 * w.grad
    w.grad = None
