"""Its state is too large to leave the device in one piece. At update 20 the learning rate leaps."""

import sys

import torch
from torch import nn

if sys.argv[1] == "cuda":
    device = "cuda"
else:
    import standin

    device = standin.install(events=True)

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 1))
model.register_buffer("table", torch.zeros(2_200_000, dtype=torch.int32))
model.to(device)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(60):
    optimizer.param_groups[0]["lr"] = 0.1 if step < 20 else 3.0
    x = torch.randn(16, 8).to(device)
    loss = (model(x) - x[:, :1]).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item(), len(standin.copies_in_flight) if device != "cuda" else None)
