import megengine as mge
import megengine.module as M
import numpy as np
from megengine.autodiff import GradManager
from toy_megengine import X

X[43, 2] = np.nan
data, model = mge.tensor(X), M.Sequential(M.Linear(8, 16), M.Sigmoid(), M.Linear(16, 3))
gm = GradManager().attach(model.parameters())
for step in range(12):
    with gm:
        gm.backward(model(data[8 * step : 8 * step + 8]).mean())  # guilty
    for weight in model.parameters() if step % 2 else ():
        weight -= 0.01 * weight.grad
        weight.grad = None
