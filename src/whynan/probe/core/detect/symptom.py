"""What was seen to be wrong with a step, before any experiment."""

from __future__ import annotations

from dataclasses import dataclass

from ..base.locations import Site

# Symptoms that are no NaN or Inf of a training step.
UNSTABLE, SAVED_COPY, DOMAIN_ERROR, MISMATCH = "unstable", "saved copy", "domain error", "mismatch"


@dataclass(frozen=True)
class Symptom:
    step: int
    updates: int
    phase: str
    what: str
    site: Site | None
    weights_hit: bool
    loss: float | None = None
    # The replay starts from state that had to be estimated, because the original was overwritten.
    approximate: bool = False
    # Where the script updates the weights of this step.
    update_site: Site | None = None
    # The loss alone was bad, so the next step can be fine again.
    can_recover: bool = False
    # The symptom is a gradient that other ranks had a share in.
    is_reduced: bool = False
    # Each bad gradient is a float16 sum over several passes, and holds Inf but no NaN.
    is_half_sum: bool = False
    loss_scale: float | None = None
    kind: str | None = None
