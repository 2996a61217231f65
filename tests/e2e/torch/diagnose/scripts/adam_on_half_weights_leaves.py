import torch
import torch.nn.functional as F
from toy_torch import X, Y, mlp

model = mlp().half()
optimizer = torch.optim.Adam(model.parameters())
F.cross_entropy(model(X.half()), Y).backward()
try:
    optimizer.step()  # guilty
finally:
    torch.save(model.state_dict(), "model.pt")
    print(all(each.isfinite().all() for each in torch.load("model.pt").values()))
