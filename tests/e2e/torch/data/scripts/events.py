"""A stream that reads one open file, with a reading of 0 in two events."""

import json

import torch
from torch.utils.data import DataLoader, IterableDataset
from toy_torch import X, mlp

with open("events.jsonl", "w") as file:
    for number in range(256):
        print(
            json.dumps({"id": f"e{number}", "x": X[number].tolist(), "flow": float(number not in (43, 200))}), file=file
        )


class Events(IterableDataset):
    def __init__(self):
        self.file = open("events.jsonl")

    def __iter__(self):
        self.file.seek(0)
        for line in iter(self.file.readline, ""):
            event = json.loads(line)
            yield {"id": event["id"], "x": torch.tensor(event["x"]), "flow": torch.tensor(event["flow"])}


model = mlp(1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for batch in DataLoader(Events(), 8):
    loss = (model(batch["x"])[:, 0] - batch["flow"].log()).abs().mean()  # guilty
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(*batch["id"], loss.item())
