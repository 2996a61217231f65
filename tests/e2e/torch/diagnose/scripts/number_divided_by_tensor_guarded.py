from toy_torch import mlp, train

model = mlp()
train(model, lambda step, x, y: (2 / model(x).relu()).log().mean())  # guilty
