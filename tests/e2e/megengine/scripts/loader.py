import numpy as np
from megengine import tensor
from megengine.data import DataLoader, SequentialSampler
from megengine.data.dataset import ArrayDataset
from megengine.functional.nn import cross_entropy
from toy_megengine import X, Y, mlp, train

X[[43, 200], 2] = np.nan
rows, model = ArrayDataset(X, Y), mlp()
loader = DataLoader(rows, SequentialSampler(rows, 8))
batches = iter(loader)


def loss_of(*_):
    x, y = next(batches)
    return cross_entropy(model(tensor(x)), tensor(y))


train(model, loss_of, 32)
