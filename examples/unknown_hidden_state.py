"""The fault depends on a generator, which a replay cannot wind back."""

import torch
from torch import nn


class Scaled(nn.Linear):
    scales = iter([1.0] * 5 + [float("inf")] + [1.0] * 1000)

    def forward(self, x):
        return super().forward(x) * next(self.scales)


torch.manual_seed(0)
model = Scaled(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

for _ in range(20):
    x = torch.randn(32, 4)
    loss = nn.functional.mse_loss(model(x), x.sum(1, keepdim=True))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"loss {loss.item():.3f}")
