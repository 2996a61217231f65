import sys

import timing
import torch
from torch import nn

torch.manual_seed(0)
torch.autograd.set_detect_anomaly(timing.WAY == "peer")


def stack(count, block):
    return nn.Sequential(*(layer for at in range(count) for layer in block(at)))


def convolution(at):
    return nn.Conv2d(32 if at else 3, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()


def attention(_):
    return [nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)]


BODIES = {
    "mlp": lambda: (stack(2, lambda at: (nn.Linear(256 if at else 64, 256), nn.ReLU())), (64, 64)),
    "wide": lambda: (stack(4, lambda _: (nn.Linear(1024, 1024), nn.ReLU())), (32, 1024)),
    "cnn": lambda: (stack(4, convolution).append(nn.AdaptiveAvgPool2d(1)), (16, 3, 32, 32)),
    "transformer": lambda: (stack(4, attention), (8, 32, 128)),
}


def build(name):
    body, shape = BODIES[name]()
    inputs = torch.randn(shape)
    model = nn.Sequential(body, nn.Flatten(), nn.Linear(body(inputs)[0].numel(), 10))
    return model.to(timing.DEVICE), inputs.to(timing.DEVICE)


def stepper(model, inputs):
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)

    def step():
        loss = nn.functional.cross_entropy(model(inputs), torch.randint(10, (len(inputs),), device=inputs.device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return step


if __name__ == "__main__":
    timing.run(stepper(*build(sys.argv[2])))
