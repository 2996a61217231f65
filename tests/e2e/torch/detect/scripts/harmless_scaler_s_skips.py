import random

import torch
import torch.nn.functional as F
from torch import nn
from toy_torch import X, Y, mlp


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.norm, self.average = mlp(), nn.BatchNorm1d(3), mlp().requires_grad_(False)
        self.generator, self.seen = torch.Generator().manual_seed(1), []

    def forward(self, x):
        print("forward")
        self.seen.append(random.random())
        self.average[0].weight.data.lerp_(self.net[0].weight.data, 0.1)
        self.average[2].weight.data = 0.9 * self.average[2].weight.data
        return self.norm(self.net(x + torch.randn(8, generator=self.generator)))


model, scaler = Noisy(), torch.amp.GradScaler("cpu", init_scale=2.0**22, growth_interval=3)
optimizer = torch.optim.AdamW(model.net.parameters(), fused=True)
for step in range(30):
    with torch.autocast("cpu", dtype=torch.float16):
        loss = F.cross_entropy(model(X), Y)
    model.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
print(model.seen, [float(t.sum()) for t in model.state_dict().values()], torch.rand(1), scaler.get_scale())
