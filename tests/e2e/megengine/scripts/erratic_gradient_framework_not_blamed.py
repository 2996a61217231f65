import megengine as mge
import megengine.module as M
from megengine.autodiff import GradManager
from toy_megengine import X

model = M.BatchNorm2d(4)
model.eval()
gm = GradManager().attach(model.parameters())
for step in range(400):
    with gm:
        gm.backward(model(mge.tensor(X[:36].reshape(2, 4, 6, 6))).sum())
    model.weight.grad = model.bias.grad = None
