import megengine as mge
import megengine.functional as F
import megengine.module as M
import megengine.traced_module as tm
import numpy as np
from megengine import amp
from megengine.autodiff import Function, GradManager
from megengine.optimizer import SGD
from toy_megengine import batch, mlp, train


class Reverse(Function):
    def forward(self, x):
        return x

    def backward(self, g):
        return -g


model = M.Sequential(M.Linear(8, 16), M.BatchNorm1d(16), M.Dropout(0.3), M.ReLU(), M.Linear(16, 3))
mask = mge.tensor([0, 0, -np.inf])


def loss_of(step, x, y):
    out = Reverse()(model(x + mge.random.normal(size=x.shape)))
    return F.nn.cross_entropy(F.where(out > 0, out, out / 2), y) + F.softmax(out + mask)[:, 0].mean()


train(model, loss_of, 6)
print(tm.trace_module(mlp(), batch(0)[0]).flatten().graph)

gm, optimizer = GradManager().attach(model.parameters()), SGD(model.parameters(), 0.1)
scaler = amp.GradScaler(2.0**20)  # its first steps overflow
for step in range(12):
    with gm, amp.autocast():
        scaler.backward(gm, F.nn.cross_entropy(model(batch(step)[0]), batch(step)[1]))
    optimizer.step().clear_grad()


@mge.jit.trace(symbolic=True)
def traced(x, y):
    with gm:
        loss = F.nn.cross_entropy(model(x), y)
        gm.backward(loss)
    optimizer.step().clear_grad()
    return loss


print([traced(*batch(step)).item() for step in range(3)], scaler.scale_factor)
print(mge.random.uniform(size=(2,)), np.random.rand())
