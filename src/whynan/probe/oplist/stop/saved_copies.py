"""Weights that are saved without being trained, as a moving average is. No step or update reads them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import Any, Sequence

import numpy as np

from ...core.base.locations import Site
from ...core.detect.symptom import SAVED_COPY, Symptom
from ...core.session import Session
from ..base import arrays
from ..base.nodes import Framework
from ..diagnose.recorded_step import OpListRecordedStep
from ..replay.walk import Step

Shape = Sequence[int]


def are_wanted(session: Session) -> bool:
    return bool(session.steps) and session.finding is None and session.earlier_finding is None


def matrices_of_a_copy(saved: Iterable[Shape], trained: Iterable[Shape]) -> set[Shape]:
    """Empty unless every matrix of the model is matched. A vector can as well be a metric, one for each class."""
    wanted: Counter[Shape] = Counter(tuple(shape) for shape in trained if len(shape) > 1)
    return set() if wanted - Counter(map(tuple, saved)) else set(wanted)


def examine(session: Session, framework: Framework, saved: Iterable[tuple[str, Any]], site: Site | None) -> None:
    """`saved` has each array with its name. The trained weights must be finite. May raise the stop."""
    for name, data in saved:
        values = arrays.numbers_of(data)
        has_nan = bool(np.isnan(values).any())
        # -inf alone is a mask, and an optimizer's sum of squares, which is never negative, may overflow unharmed.
        if has_nan or (np.isposinf(values).any() and (values < 0).any()):
            what = f"the weights that were saved hold {'NaN' if has_nan else 'Inf'}, in {name}"
            symptom = Symptom(session.steps - 1, session.updates, "update", what, site, False, kind=SAVED_COPY)
            session.report_aside(OpListRecordedStep(framework, Step(), session.updates, site), symptom, None)
            return
