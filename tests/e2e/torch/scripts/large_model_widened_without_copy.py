import ctypes
import resource

from torch import nn
from toy_torch import batch

ctypes.CDLL(None).mallopt(-3, 1 << 20)  # M_MMAP_THRESHOLD, so that the peak counts tensors and no holes in the heap
model = nn.Sequential(nn.Linear(8, 2000), *(nn.Linear(2000, 2000) for _ in range(12)))
model[1:7].requires_grad_(False)


def loss_of(step, x, y):
    if step == 2:
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, flush=True)
    tiny = model(x).square().mean() * (1e-30 if step == 2 else 1)
    return (tiny * tiny).sqrt()  # guilty


# With no optimizer, a fix is not tried with updates, which takes copies where there is room for them.
for step in range(3):
    model.zero_grad()
    loss_of(step, *batch(step)).backward()
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
