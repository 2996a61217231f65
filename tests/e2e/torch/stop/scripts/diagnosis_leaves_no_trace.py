import logging
import sys

import torch
import torch.nn.functional as F
from toy_torch import X, Y, mlp

logging.basicConfig(stream=sys.stdout, level=logging.INFO)
calls = 0


def count(*_):
    global calls
    calls += 1
    logging.info("forward")


class Rows(torch.utils.data.Dataset):
    reads, uses = [], torch.zeros(64)

    def __len__(self):
        return 64

    def __getitem__(self, index):
        self.reads.append(index)
        self.uses[index] += 1
        row = X[index] / torch.tensor(float(index != 43))  # guilty
        return row, Y[index]


model = mlp()
model[0].register_forward_hook(count)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for x, y in torch.utils.data.DataLoader(Rows(), 8):
    loss = F.cross_entropy(model(x), y)
    if loss.isfinite():
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
print(calls, len(Rows.reads), Rows.uses.sum().item(), loss.item())
