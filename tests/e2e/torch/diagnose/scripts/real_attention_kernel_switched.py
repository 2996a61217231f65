import torch.nn.functional as F
from torch import nn
from toy_torch import X, train

model = nn.Linear(8, 96)


def loss_of(step, x, y):
    q, k, v = model(3e5 * (1 + 0.3 * X[:132].view(4, 33, 8))).view(4, 1, 33, 96).chunk(3, -1)
    return F.layer_norm(F.scaled_dot_product_attention(q, k, v), [32])[..., 0].mean()  # guilty


train(model, loss_of)
