import gc

import torch
from toy_torch import X, mlp, train

model, collections = mlp(), []


def loss_of(step, x, y):
    if step == 4:
        gc.collect()
        gc.callbacks.append(lambda phase, _: collections.append(phase))
    with torch.no_grad():
        for row in range(200):
            model(X[row]).softmax(0).argmax()
    return model(x).mean()


train(model, loss_of, 20)
print(len(collections))
