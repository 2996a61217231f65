import torch
import torch.nn.functional as F
from toy_torch import X, mlp, train

torch.__future__.set_swap_module_params_on_conversion(True)
model = mlp()
model.register_buffer("centre", torch.zeros(3))
with torch.no_grad():
    model.centre.copy_(model(X).mean(0))
train(model, lambda step, x, y: F.cross_entropy(model(x) - model.centre, y), 4)
model.load_state_dict({name: value.clone() for name, value in model.state_dict().items()})
