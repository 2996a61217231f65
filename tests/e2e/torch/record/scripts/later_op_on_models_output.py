import torch
from toy_torch import mlp, train

teacher, model = mlp(), mlp()


def loss_of(step, x, y):
    with torch.no_grad():
        made = teacher(x) * (torch.arange(8) != 2 + 9 * (step != 3))[:, None]
        made = (made / made.norm(dim=1, keepdim=True)).numpy()
    return (model(x) - torch.tensor(made * 2)).square().mean()


train(model, loss_of, 5)
