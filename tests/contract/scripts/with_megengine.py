import os

import megengine as mge
import megengine.functional as F
from megengine.autodiff import GradManager
from megengine.optimizer import SGD
from toy_megengine import X, batch, mlp

fault, model = os.environ["FAULT"], mlp(1)
if fault == "sample":
    X[43, 2] = float("nan")
if fault == "singularity":
    X[44] = X[45]
optimizer, manager = SGD(model.parameters(), 0.01), GradManager().attach(model.parameters())
for step in range(12):
    with manager:
        out = model(batch(step)[0])
        loss = F.sqrt(F.square(out[::2] - out[1::2]).sum(1)).mean()  # guilty
        manager.backward(loss)
    optimizer.step().clear_grad()
    print(loss.item())
    if step % 4 == 3:
        mge.save(model.state_dict(), "checkpoint")
        print("saved")
