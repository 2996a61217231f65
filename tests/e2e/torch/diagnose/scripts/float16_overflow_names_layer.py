import torch
import torch.nn.functional as F
from torch import nn
from toy_torch import X, Y

model = nn.Sequential(nn.Linear(8, 64), nn.Dropout(0.1), nn.Linear(64, 64), nn.LayerNorm(64), nn.Linear(64, 3))
model[0].weight.data *= 300
model[2].weight.data *= 900
scaler, optimizer = torch.amp.GradScaler("cpu"), torch.optim.SGD(model.parameters(), 0.1)
with torch.autocast("cpu", dtype=torch.float16):
    loss = F.cross_entropy(model(X), Y)  # guilty
scaler.scale(loss).backward()
