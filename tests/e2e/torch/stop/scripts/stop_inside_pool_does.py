import math
import multiprocessing

import torch.nn.functional as F
from toy_torch import mlp, train


def trial(factor):
    model = mlp()
    train(model, lambda step, x, y: F.cross_entropy(model(x * factor), y), 2)


with multiprocessing.get_context("fork").Pool(1) as pool:
    results = [pool.apply_async(trial, (factor,)) for factor in (math.nan, 1.0)]
    for result in results:
        result.wait(60)
    print([result.successful() for result in results])
