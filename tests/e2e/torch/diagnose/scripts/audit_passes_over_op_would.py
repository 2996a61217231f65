from machine import device
from torch import nn
from toy_torch import X

model = nn.Sequential(nn.Linear(8, 4096), nn.Linear(4096, 4096)).to(device)
model(X.repeat(8, 1).to(device)).mean().backward()
