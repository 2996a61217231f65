import copy
import pickle

import torch
import torch.nn.functional as F
from torch import nn
from toy_torch import X, mlp, train

model = mlp()
with torch.device("meta"):
    print(mlp()(torch.ones(2, 8)).device, torch.ones(1).device)
torch.set_default_device("cpu")
train(model, lambda step, x, y: torch.vmap(model)(x).square().mean(), 3)
torch.set_default_device(None)
scripted = torch.jit.script(nn.Sequential(nn.BatchNorm1d(8), model))
train(scripted, lambda step, x, y: F.cross_entropy(scripted(x), y), 3)
print(torch.jit.trace(model, X).graph.__str__().count("aten::"), torch.export.export(model, (X,)).graph)
print(torch.fx.symbolic_trace(model).code, len(pickle.dumps(copy.deepcopy(model)[0].bias.tolist())))
print(torch.func.grad(lambda x: model(x).sum())(X[0]))
with torch.inference_mode():
    frozen = model(X).mul_(2)
train(model, lambda step, x, y: (model(x) - frozen[:8].clone()).square().mean(), 2)
