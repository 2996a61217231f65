import gzip
import math
import threading
import time

import torch.nn.functional as F
from toy_torch import mlp, train


def write_slowly():
    time.sleep(2)
    open("slow", "w").close()


threading.Thread(target=write_slowly).start()
model = mlp()
with gzip.open("log.gz", "wt") as log:
    log.write("begun")
    train(model, lambda step, x, y: F.cross_entropy(model(x * (math.nan if step == 3 else 1)), y))
