import math
import time

import torch.nn.functional as F
from toy_torch import mlp, train

clock, model = time.monotonic, mlp()


def loss_of(step, x, y):
    time.monotonic = lambda: clock() + max(0, step - 5)
    return F.cross_entropy(model(x * (math.nan if step == 3 else 1)), y)


try:
    train(model, loss_of, 1000)
except KeyboardInterrupt:
    print(all(weight.isfinite().all() for weight in model.parameters()))
