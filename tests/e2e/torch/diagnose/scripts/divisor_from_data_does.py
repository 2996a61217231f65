from toy_torch import X, mlp, train

X[45, 0], model = 0, mlp()
train(model, lambda step, x, y: (model(x) / x[:, :1]).tanh().mean())  # guilty
