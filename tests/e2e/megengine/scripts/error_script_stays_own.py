import megengine.functional as F
from toy_megengine import mlp, train

model = mlp()
train(model, lambda step, x, y: (model(x)[model(x) > 0] + F.ones(100)).sum())
