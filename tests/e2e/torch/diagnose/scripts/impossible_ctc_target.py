import torch
import torch.nn.functional as F
from toy_torch import mlp, train

model = mlp(24)


def loss_of(step, x, y):
    log_probs = model(x).view(8, 6, 4).transpose(0, 1).log_softmax(-1)
    lengths = torch.full((8,), 2)
    lengths[5] = 5 if step == 3 else 2
    return F.ctc_loss(log_probs, torch.ones(8, 5, dtype=torch.long), torch.full((8,), 6), lengths)  # guilty


train(model, loss_of)
