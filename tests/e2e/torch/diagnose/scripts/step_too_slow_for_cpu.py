import time
import traceback

import torch
from machine import device
from torch import nn
from toy_torch import X


@torch.library.custom_op("script::heavy", mutates_args=(), device_types="cpu")
def heavy(x: torch.Tensor) -> torch.Tensor:
    time.sleep(0 if any(frame.name == "run_on_host" for frame in traceback.extract_stack()) else 0.5)
    return x.clone()


heavy.register_autograd(lambda context, gradient: gradient)


class Net(nn.Linear):
    def forward(self, x):
        h = super().forward(x)
        for _ in range(60):
            h = heavy(h)
        return h.log()  # guilty


Net(8, 3).to(device)(X.to(device)).mean().backward()
