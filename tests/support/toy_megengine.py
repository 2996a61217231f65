# A small task that scripts import, or that goes before a script given as text.
import megengine as mge
import megengine.functional as F
import megengine.module as M
import numpy as np
from megengine import amp
from megengine.autodiff import Function, GradManager
from megengine.optimizer import SGD, Adam

np.random.seed(0)
mge.random.seed(0)
X = np.random.randn(256, 8).astype("float32")
Y = X[:, :3].argmax(1).astype("int32")


def mlp(out=3):
    return M.Sequential(M.Linear(8, 16), M.ReLU(), M.Linear(16, out))


def batch(step, size=8):
    rows = np.arange(step * size, (step + 1) * size) % len(X)
    return mge.tensor(X[rows]), mge.tensor(Y[rows])


def train(model, loss_of, steps=12, optimizer=None):
    optimizer = optimizer or Adam(model.parameters(), 1e-2)
    gm = GradManager().attach(model.parameters())
    for step in range(steps):
        x, y = batch(step)
        with gm:
            loss = loss_of(step, x, y)
            gm.backward(loss)
        optimizer.step().clear_grad()  # guilty
        print(f"step {step} loss {loss.item()!r}")
