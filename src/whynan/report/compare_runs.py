"""Where two runs' losses part by more than rounding and differing random numbers explain."""

import math
from itertools import pairwise
from statistics import median

from whynan.base.errors import UsageError
from whynan.base.schema import Json
from whynan.report import compare_stacks
from whynan.report.healing import trend

FORMAT = 1
# As shares of the loss. float32 allows for TF32, and for optimizers that amplify the sign of a tiny gradient.
_ROUNDING = {"float64": 1e-6, "float32": 1e-2, "float16": 3e-2, "bfloat16": 1e-1}
# Training amplifies rounding gradually. A gap that grows this much in one step has another cause.
_JUMP = 30
_SCATTERS, _DRIFT = 6, 0.25
_WINDOW, _PERSISTENCE = 20, 3


def compare_runs(reports: list[tuple[str, Json]]) -> Json:
    try:
        return _compare(reports)
    except (KeyError, TypeError, ValueError, AttributeError, IndexError) as error:
        raise UsageError(f"A report is damaged ({type(error).__name__}: {error}).") from None


def _compare(reports: list[tuple[str, Json]]) -> Json:
    for name, report in reports:
        if not report["history"] or not _losses(report):
            raise UsageError(f"No loss was recorded in {name}, so there is nothing to compare.")
    (_, one), (_, other) = reports
    first, second = _losses(one), _losses(other)
    steps = sorted(first.keys() & second.keys())
    same_random = all(a == b for a, b in zip(one["random_marks"], other["random_marks"], strict=False))
    rounding = max(_ROUNDING.get(report["environment"]["dtype"], 1e-2) for report in (one, other))
    parted = find_parting([first[s] for s in steps], [second[s] for s in steps], rounding if same_random else None)
    return {
        "format": FORMAT,
        "runs": [_summarise(name, report) for name, report in reports],
        "steps_compared": len(steps),
        "same_random_numbers": same_random,
        "parted_at": None if parted is None else steps[parted],
        "losses_there": None if parted is None else [str(run[steps[parted]]) for run in (first, second)],
        "differences": compare_stacks.differences(one["environment"], other["environment"]),
    }


def _losses(report: Json) -> dict[int, float]:
    pairs = zip(report["history"]["step"], report["history"]["loss"], strict=True)
    return {int(step): float(loss) for step, loss in pairs if loss is not None}


def find_parting(first: list[float], second: list[float], rounding: float | None) -> int | None:
    """`rounding` is None if the runs drew different random numbers, and so can agree only on average."""
    widest_gap, apart_for = 0.0, 0
    for index, (one, other) in enumerate(zip(first, second, strict=True)):
        if not (math.isfinite(one) and math.isfinite(other)):
            if math.isfinite(one) or math.isfinite(other):
                return index - apart_for
            continue
        gap, size = abs(one - other), min(abs(one), abs(other))
        scatter = min(_scatter(run[max(0, index - _WINDOW) : index + _WINDOW]) for run in (first, second))
        if rounding is not None and gap > max(rounding * max(size, scatter), _JUMP * widest_gap, 1e-12):
            return index
        band = _SCATTERS * scatter + _DRIFT * size
        apart_for = apart_for + 1 if gap > band else 0
        if apart_for >= _PERSISTENCE or gap > 100 * band > 0:
            return index - apart_for + 1
        widest_gap = max(widest_gap, gap)
    return None


def _scatter(losses: list[float]) -> float:
    moves = [abs(later - earlier) for earlier, later in pairwise(losses)]
    return median(list(filter(math.isfinite, moves)) or [0.0])


def _summarise(name: str, report: Json) -> Json:
    start, end = trend(list(_losses(report).values()))
    return {
        "name": name,
        "steps": int(report["steps_watched"]),
        "bad_steps": [int(step) for step in report["bad_steps"]],
        "bad_step_count": int(report["bad_step_count"]),
        "finite": not report["bad_step_count"],
        "first_loss": start,
        "last_loss": end,
        "fell": start is not None and end is not None and end < start,
        "cut_short": bool(report["stopped"] or report["exit_status"] or report["probe_failure"]),
    }
