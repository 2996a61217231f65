import torch
from torch import nn
from toy_torch import train

torch.__future__.set_swap_module_params_on_conversion(True)
model = nn.Linear(8, 1_100_000)
model.register_buffer("table", torch.ones(9_000_000))
model.load_state_dict(model.state_dict())
train(model.double().float(), lambda step, x, y: model(x).mean(), 2)
