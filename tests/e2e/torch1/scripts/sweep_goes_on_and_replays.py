import multiprocessing
import pickle
import types

import torch
import torch.nn.functional as F
from torch import nn
from toy_torch import X, train

seen, results = [], []


class Square(torch.autograd.Function):
    forward = backward = staticmethod(lambda context, x: x * x)


class Net(nn.Linear):
    def forward(self, x):
        self.notes.calls["forward"] += 1
        return super().forward(x)


for spoiled in (None, 2, None):
    model = Net(8, 3)
    model.notes = types.SimpleNamespace(calls={"forward": 0})
    model.register_forward_hook(lambda *_: seen.append(1))
    train(model, lambda step, x, y: F.cross_entropy(model(x / (step != spoiled)), y), 4)
    results.append((model.notes.calls, len(seen), model(X).sum()))
    torch.save(results, "results.pt")
with multiprocessing.Pool(1) as pool:
    pool.apply(torch.save, (X, "pooled.pt"))
print(results, pickle.loads(pickle.dumps([Square.apply, torch.Tensor.relu]))[0](torch.load("pooled.pt")[0]))
