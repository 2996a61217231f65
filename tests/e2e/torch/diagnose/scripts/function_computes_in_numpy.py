import numpy as np
import torch
from toy_torch import X, mlp


class Log(torch.autograd.Function):
    forward = staticmethod(lambda context, h: h.new_tensor(np.log(h.detach().numpy())))
    backward = staticmethod(lambda context, gradient: gradient)


Log.apply(mlp()(X)).mean().backward()  # guilty
