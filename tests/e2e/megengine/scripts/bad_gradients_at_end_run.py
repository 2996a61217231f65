import megengine.functional as F
import numpy as np
from megengine.autodiff import GradManager
from megengine.optimizer import SGD
from toy_megengine import batch, mlp

model = mlp()
gm, optimizer = GradManager().attach(model.parameters()), SGD(model.parameters(), 0.1)
for step in range(5):
    with gm:
        gm.backward(F.sqrt(F.square(model(batch(step)[0]) * float(step != 2)).sum()))
    if not np.isfinite(model[0].weight.grad.numpy()).all():
        break
    optimizer.step().clear_grad()
