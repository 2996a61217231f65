import sys

import torch
from torch import nn
from toy_torch import X, train


class Tagged(nn.Linear):
    def forward(self, rows, notes):
        return super().forward(torch.stack([row["x"] for row in rows])).sum(1).square().sqrt()  # guilty


model, body, entered = Tagged(8, 3, bias=False), nn.Linear(8, 8, bias=False), []
notes = [{"boxes": [[1, 2, 3, 4]] * 10} for _ in range(5000)]


def loss_of(step, x, y):
    rows = [{"x": row} for row in body(X[:70] * (step != 3))]
    sys.setprofile(lambda frame, event, _: entered.append(event) if event == "call" else None)
    loss = model(rows, notes).mean()
    sys.setprofile(None)
    assert len(entered) < 5000 * (step + 1)
    return loss


train(nn.ModuleList([model, body]), loss_of)
