"""Values to stand in for those that NaN or Inf has overwritten."""

from __future__ import annotations

import torch
from torch import Tensor

from . import measure

# Neither 0 nor large, so that it serves as a bias, a scale or a variance.
ORDINARY = 0.01


def ordinary_where_lost(tensor: Tensor) -> Tensor:
    """Zeros, equal values or negative ones could break an op that the real values passed."""
    if measure.floats_of(tensor) is not tensor or tensor.is_complex():
        return tensor.detach().nan_to_num(ORDINARY, ORDINARY, ORDINARY)
    generator = torch.Generator().manual_seed(0)
    ordinary = torch.empty(tensor.shape, device="cpu").uniform_(ORDINARY, 2 * ORDINARY, generator=generator)
    return torch.where(tensor.detach().isfinite(), tensor.detach(), ordinary.to(tensor.device, tensor.dtype))
