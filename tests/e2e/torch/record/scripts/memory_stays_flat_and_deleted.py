import gc
import resource
import weakref

import torch
from torch import nn
from toy_torch import X, mlp


def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


model, total = nn.Linear(4096, 1), 0


def steps(count):
    global total
    for _ in range(count):
        loss = model(torch.randn(64, 4096)).mean()
        loss.backward()
        total = total + loss
    for _ in range(count):
        model(torch.randn(64, 4096)).argmax()
        with torch.no_grad():
            model(torch.randn(64, 4096))


steps(100)
before = peak()
steps(400)
print(peak() / before)
other = mlp()
with torch.no_grad():
    other(X)
reference = weakref.ref(other)
del other
gc.collect()
print(reference())
