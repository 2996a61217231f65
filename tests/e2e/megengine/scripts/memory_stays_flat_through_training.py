import gc

import megengine as mge
import megengine.functional as F
import numpy as np
from toy_megengine import mlp, train

model = mlp()


def tensors_alive():
    gc.collect()
    return sum(isinstance(each, mge.Tensor) for each in gc.get_objects())


def run(steps):
    train(model, lambda step, x, y: F.nn.cross_entropy(model(x), y), steps)
    return tensors_alive()


print(run(3) == run(60))
for _ in range(100):
    model(mge.tensor(np.ones((1 << 15, 8), "float32")))
print(tensors_alive() < 100)
