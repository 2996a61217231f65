import torch
from torch import nn
from toy_torch import train


class Policy(nn.Linear):
    def forward(self, x, floor):
        spread = torch.sqrt(super().forward(x).sigmoid() + floor)  # guilty
        return torch.distributions.Normal(0, spread)


model = Policy(8, 1)
train(model, lambda step, x, y: -model(x, -2 if step == 4 else 1).log_prob(x[:, :1]).mean())
