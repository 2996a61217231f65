"""Lists of dicts, sorted by the collate function. Two images have a box of no width."""

import torch
from torch import nn
from torch.utils.data import DataLoader
from toy_torch import X, mlp

records = [
    {"image_id": 900 + at, "image": X[at], "widths": torch.arange(1.0, 2 + at % 3) - int(at in (21, 50))}
    for at in range(64)
]


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp(1)

    def forward(self, batch):
        sizes = self.body(torch.stack([each["image"] for each in batch]))
        return sum((size - each["widths"].log()).abs().mean() for size, each in zip(sizes, batch))  # guilty


model = Detector()
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for batch in DataLoader(records, 8, collate_fn=lambda batch: sorted(batch, key=lambda each: -len(each["widths"]))):
    loss = model(batch)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(loss.item())
