"""A singular operand that the step drew at random is no fault of a sample's."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ..base.locations import Site
from .failure_kinds import Failure, Kind
from .graph import Op


@dataclass(frozen=True)
class Draw:
    site: Site
    # If not, it may be made-up data: the model reads nothing else, or a function of the data code drew it.
    is_noise: bool


def draw_behind(failure: Failure | None, ops: Sequence[Op], loop: Site | None) -> Draw | None:
    """`loop` is where the script runs its backward pass."""
    if failure is None or failure.kind not in (Kind.SINGULAR, Kind.MASKED) or failure.uses_weights:
        return None
    site = next(filter(None, (operand.drawn_at for operand in failure.operands)), None)
    if site is None or any(operand.uses_data for operand in failure.operands):
        return None
    in_graph = [op for op in ops if not op.prepares_batch]
    training = {(place.file, place.function) for place in (loop, *(op.site for op in in_graph)) if place}
    layers = (op for op in in_graph if any(value.uses_weights for value in op.inputs))
    first_fed = next((op for op in layers if any(value.uses_batch for value in op.inputs)), None)
    reads_data = first_fed is not None and any(value.uses_data for value in first_fed.inputs)
    return Draw(site, reads_data and (site.file, site.function) in training)
