import os
import time

import torch.nn.functional as F
from toy_torch import mlp, train


def replace_slowly(draft, path, replace=os.replace):
    print("written")
    time.sleep(0.2)
    replace(draft, path)


os.replace = replace_slowly
model = mlp()
train(model, lambda step, x, y: time.sleep(0.6) or F.cross_entropy(model(x), y))
