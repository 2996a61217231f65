import megengine.functional as F
from toy_megengine import mlp, train

model = mlp(2)


def loss_of(step, x, y):
    model.kept = model(x) * F.dropout(F.ones((8, 2)), 0.6, training=step == 3)
    return ((model.kept**2).sum(1) ** 0.5).mean()  # guilty


train(model, loss_of)
