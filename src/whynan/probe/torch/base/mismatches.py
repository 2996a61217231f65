"""Compare what a device gave with what it should have given."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor

from ...core.burn.schedule import Mismatch, as_word


def mismatch_of(actual: Tensor, expected: Tensor, tolerance: float = 0.0) -> Mismatch | None:
    """Compared on the host. NaN is never within the tolerance."""
    actual = actual.detach().cpu()
    expected = expected.cpu().expand_as(actual)
    wrong = (~((actual.double() - expected).abs() <= tolerance) if tolerance else actual != expected).flatten()
    if not wrong.any():
        return None
    index = int(wrong.to(torch.uint8).argmax())
    show: Callable[[Any], str] = repr if actual.is_floating_point() else as_word
    got, right = (show(tensor.flatten()[index].item()) for tensor in (actual, expected))
    return Mismatch(int(wrong.count_nonzero()), wrong.numel(), index, got, right)
