import megengine as mge
import megengine.functional as F
import megengine.module as M
import numpy as np
from toy_megengine import mlp, train


class Subspace(M.Module):
    def forward(self, basis):
        inverse = F.matinv(F.matmul(basis, basis, transpose_a=True))
        return F.sqrt((F.matmul(basis, inverse) * basis).sum(1))  # guilty


model, subspace = mlp(1), Subspace()


def loss_of(step, x, y):
    draw = np.random.RandomState(step).randn
    spread = 1e-4 if step % 3 == 2 else 1
    basis = mge.tensor(100 * (draw(64, 1) + spread * draw(64, 16)), dtype="float32")
    return F.abs(model(x) - subspace(basis)).mean()


train(model, loss_of, 10)
