import sys

import megengine.functional as F
import megengine.module as M
import numpy as np
from megengine.autodiff import GradManager
from megengine.optimizer import Adam
from toy_megengine import X, batch

X[24:32, 1] = X[56:64, 0] = np.nan
model = M.Sequential(M.BatchNorm1d(8), M.Linear(8, 3))
optimizer, gm = Adam(model.parameters(), 1e-2), GradManager().attach(model.parameters())
for step in range(12):
    x, y = batch(step)
    if step not in (3, 7) or len(sys.argv) < 2:
        with gm:
            gm.backward(F.nn.cross_entropy(model(x), y))
        optimizer.step().clear_grad()
print([float(np.sum(value)) for value in model.state_dict().values()])
