import torch
import torch.nn.functional as F
from toy_torch import X, mlp, train

torch.use_deterministic_algorithms(True)  # unwritten memory then holds NaN
model = mlp()
for _ in range(3):
    out = model(X)
    torch.autograd.grad(out, list(model.parameters()), torch.empty_like(out))
train(model, lambda step, x, y: F.cross_entropy(model(x), y), 4)
