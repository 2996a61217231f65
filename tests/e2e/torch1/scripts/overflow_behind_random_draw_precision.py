import torch.nn.functional as F
from toy_torch import mlp, train

model = mlp()


def loss_of(step, x, y):
    scores = F.dropout(model(x), 0.2) + 100 * (step == 4)
    odds = scores.exp()  # guilty
    return F.nll_loss((odds / odds.sum(1, keepdim=True)).log(), y)


train(model, loss_of)
