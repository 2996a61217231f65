import torch
import torch.nn.functional as F
from machine import device
from toy_torch import mlp, train

if device.type == "cpu":
    torch.cuda.set_device(0)
    model = mlp().cuda().to("cuda:0").to(torch.device("cuda"))
    move = lambda t: t.pin_memory().cuda(non_blocking=True).to(0) + torch.zeros((), device="cuda").long()
else:
    model, move = mlp().to(device), lambda t: t.to(device)
train(model, lambda step, x, y: F.cross_entropy(model(move(x)), move(y)))
