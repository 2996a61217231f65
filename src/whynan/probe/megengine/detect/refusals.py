"""See that the CPU's kernel would refuse a matrix, in time to say why. That mostly aborts the process.

NaN takes the place of the inverse until the step has been explained. Then the kernel gets its matrix after all.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from megengine import Tensor

from ...core.base.locations import Site
from ..base import internals, inversion
from ..record.tape import Ref

WHAT = "matinv got a matrix that its kernel rejects"
NOTE = 'Then matinv failed with "pivot value too small", as it would have unwatched.'


class KernelError(Exception):
    """Its cause is the script's own error."""


@dataclass
class Refusal:
    matrices: Any
    # The inverse, as the tape has it.
    result: Ref

    @property
    def site(self) -> Site | None:
        return self.result.entry.where.site if self.result.entry else None

    def run_kernel(self) -> None:
        try:
            _inverse(self.matrices)
            internals.wait_for_kernels()
        except RuntimeError as error:
            raise KernelError from error


def is_refused(matrices: Any) -> bool:
    if not internals.device_name(matrices.device).startswith("cpu") or matrices.dtype != np.float32:
        return False
    return inversion.has_small_pivot(matrices.numpy()) and _rounds_as_the_kernel_does()


@lru_cache(None)
def _rounds_as_the_kernel_does() -> bool:
    """Rounding decides a nearly singular case, and a matrix that the kernel would take must reach it."""
    matrices = np.sin(np.arange(3 * 17 * 17.0) ** 2).reshape(3, 17, 17).astype(np.float32)
    return bool(np.array_equal(_inverse(Tensor(matrices, device="cpu0")), inversion.gauss_jordan(matrices)[0]))


def _inverse(matrices: Any) -> Any:
    return internals.apply(internals.MatrixInverse(), matrices)[0].numpy()
