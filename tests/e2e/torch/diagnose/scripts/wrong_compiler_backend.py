import torch
import torch.nn.functional as F
from toy_torch import mlp, train


def careless(graph, examples):
    for node in graph.graph.nodes:
        if node.target is F.softplus:
            node.target = naive_softplus
    graph.recompile()
    return graph


def naive_softplus(x):
    return x.exp().log1p()


activation = torch.compile(lambda x: F.softplus(x), backend=careless)
model = mlp()
train(model, lambda step, x, y: activation(model(x) + 25 * step).mean())  # guilty
