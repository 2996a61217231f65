import pickle

import cloudpickle
import torch
from toy_torch import mlp


class Square(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x * x


class Still(torch.optim.SGD):
    def step(self):
        return "stepped"


model = mlp()
sent = Square.apply, Still(model.parameters(), 0.1), model.__call__, torch.overrides.has_torch_function
open("sent", "wb").write(cloudpickle.dumps(sent))
open("named", "wb").write(pickle.dumps((torch.save, torch.load, torch.compile, torch.optim.SGD.step)))
