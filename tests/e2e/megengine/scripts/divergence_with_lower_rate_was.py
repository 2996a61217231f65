from megengine.optimizer import SGD
from toy_megengine import mlp, train

model = mlp(8)
train(model, lambda step, x, y: ((model(x) - 10 * x) ** 2).mean(), 60, SGD(model.parameters(), 0.5))
