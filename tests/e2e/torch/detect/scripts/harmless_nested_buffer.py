import torch
import torch.nn.functional as F
from toy_torch import mlp, train

model = mlp()
model.register_buffer("ragged", torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]))
train(model, lambda step, x, y: F.cross_entropy(model(x), y))
