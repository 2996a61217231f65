import megengine.functional as F
from megengine.optimizer import Adam
from toy_megengine import X, mlp, train

X[:, 0] = 0
model = mlp()
train(model, lambda step, x, y: F.nn.cross_entropy(model(x), y), 5, Adam(model.parameters(), 1e-2, eps=0.0))
