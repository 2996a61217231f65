import torch
from toy_torch import mlp, train

model = mlp(2)


def loss_of(step, x, y):
    gram = torch.diag(torch.tensor([1, 1e-30 if step == 2 else 1])) * model(x).square().mean().detach().sign()
    return (model(x) @ torch.linalg.inv(gram)).square().mean()


train(model, loss_of)
