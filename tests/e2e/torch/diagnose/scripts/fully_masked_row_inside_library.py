import torch
from torch import nn
from toy_torch import train

model = nn.MultiheadAttention(8, 2, batch_first=True)


def loss_of(step, x, y):
    h = x[:, None].expand(8, 4, 8)
    padding = torch.zeros(8, 4, dtype=torch.bool)
    padding[6] = step == 2
    return model(h, h, h, key_padding_mask=padding)[0].square().mean()  # guilty


train(model, loss_of)
