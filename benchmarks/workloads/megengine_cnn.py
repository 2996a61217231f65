import megengine as mge
import megengine.functional as F
import megengine.module as M
import numpy as np
import timing
from megengine.autodiff import GradManager
from megengine.optimizer import Adam


def block(before, after):
    return M.Sequential(M.Conv2d(before, after, 3, padding=1), M.BatchNorm2d(after), M.ReLU(), M.MaxPool2d(2))


def step():
    images, labels = np.random.rand(4, 3, 32, 32).astype("float32"), np.random.randint(10, size=4, dtype="int32")
    with manager:
        loss = F.nn.cross_entropy(head(F.flatten(body(mge.tensor(images)), 1)), mge.tensor(labels))
        manager.backward(loss)
    optimizer.step().clear_grad()
    loss.item()


body, head = M.Sequential(block(3, 16), block(16, 32), block(32, 64)), M.Sequential(M.Dropout(0.2), M.Linear(1024, 10))
weights = [*body.parameters(), *head.parameters()]
manager, optimizer = GradManager().attach(weights), Adam(weights, 1e-3)
timing.run(step)
