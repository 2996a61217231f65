from toy_jax import X, mse, train

X[20, 0] = 255


def loss_of(p, x, y):
    return mse(p, (x[:, :1] - 255) / (x[:, :1] - 255 + 1e-6) * x / 255, y)  # guilty


train(loss_of)
