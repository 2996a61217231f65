import torch
import torch.nn.functional as F
from torch import nn
from toy_torch import X, Y, train


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.head = nn.Linear(8, 3 * 64), nn.Linear(64, 3)
        self.qkv.bias.data[0], self.qkv.bias.data[64] = 32, -32

    def forward(self, x, mask):
        q, k, v = self.qkv(x)[:, None].chunk(3, -1)
        h = F.scaled_dot_product_attention(q, k, v, attn_mask=mask)  # guilty
        return self.head(h[:, 0])


model = Attention().cuda()


def loss_of(step, x, y):
    length = 192 if step % 5 == 4 else 128
    mask = torch.ones(length, length, dtype=torch.bool, device="cuda").tril()
    with torch.autocast("cuda", torch.bfloat16):
        return F.cross_entropy(model(X[None, :length].cuda(), mask)[0], Y[:length].cuda())


train(model, loss_of)
