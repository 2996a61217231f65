import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters
from toy_torch import mlp, train


class Broken(nn.Sequential):
    def forward(self, x):
        x = self[0](x)
        torch._dynamo.graph_break()
        return self[1](x)


model = Broken(mlp(8), mlp())
compiled, loss = torch.compile(model, backend="eager"), torch.compile(F.cross_entropy, backend="eager")
train(model, lambda step, x, y: loss(compiled(x), y))
print(counters["stats"]["unique_graphs"], sum(counters["graph_break"].values()))
