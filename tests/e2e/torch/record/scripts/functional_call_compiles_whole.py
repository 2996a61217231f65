import torch
import torch.nn.functional as F
from toy_torch import mlp, train

model = mlp()
run = torch.compile(lambda w, x: torch.func.functional_call(model, w, (x,)), backend="eager", fullgraph=True)
train(model, lambda step, x, y: F.cross_entropy(run(dict(model.named_parameters()), x), y), 3)
