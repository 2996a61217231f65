from toy_torch import mlp, train

model, steps_left = mlp(), [6]


def countdown(module, inputs, output):
    steps_left[0] -= 1
    return output / max(steps_left[0] + 1, 0)


model.register_forward_hook(countdown)
train(model, lambda step, x, y: (model(x) * (step != 5)).square().sum().sqrt())
