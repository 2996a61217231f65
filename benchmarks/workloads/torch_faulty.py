"""A small transformer with a float16 square that overflows, or logits that break the CPU fused attention."""

import sys

import timing
import torch
import torch.nn.functional as F
from torch import nn

BY_HAND, FAULT = sys.argv[1] == "by_hand", sys.argv[2]
torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.qkv, self.norm = nn.Linear(4, 128), nn.Linear(128, 384), nn.LayerNorm(128)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(128, 512), nn.GELU(), nn.Linear(512, 128)) for _ in range(6)
        )

    def forward(self, x):
        h = self.embed(x)
        if FAULT == "kernel":
            q, k, v = self.qkv(h).unflatten(-1, (3, 4, 32)).permute(2, 0, 3, 1, 4)
            h = h + F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        else:
            h = h.half().float() if BY_HAND else h.half()
            h = h * h.abs() / (h * h).mean()
        h = self.norm(h.float())
        for block in self.blocks:
            h = h + block(h)
        return h


def step():
    loss = model(torch.randn(16, 33, 4) * (1e6 if FAULT == "kernel" else 300)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


model = Net()
optimizer = torch.optim.Adam(model.parameters(), 1e-4)
backends = torch.nn.attention.SDPBackend
with torch.nn.attention.sdpa_kernel(backends.MATH if BY_HAND else [backends.FLASH_ATTENTION, backends.MATH]):
    timing.run(step)
