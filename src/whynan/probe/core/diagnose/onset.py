"""Find in the timeline where a blow-up began, and what may have set it off. Experiments then decide."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from statistics import median

from ..base.locations import Site
from ..record.timeline import Moment, Norms, Timeline

BATCH, BUFFER, NEGATIVE_RATE, RATE_JUMP, WARM_UP, RATE = (
    "batch",
    "buffer",
    "negative rate",
    "rate jump",
    "warm-up",
    "rate",
)
HALF_MOMENTS, UNREPEATED = "half moments", "unrepeated"
_PAST, _FEWEST_PAST = 24, 4
_JUMP, _KICK, _POISONED = 3.0, 10.0, 100.0
# A change of the script's counts as the trigger up to this many updates before the numbers show it.
_LEAD = 10
_CALM_UPDATES = 12
_BLOWN_UP = 1e4
# Adam spreads a huge gradient over about this many updates, so the loss climbs and never jumps.
_MOMENTUM_LASTS, _HUGE_KICK = 32, 1e3


@dataclass(frozen=True)
class Onset:
    step: int
    updates: int
    # One of the above, or an event's kind.
    trigger: str
    # The loss before it, and the rate at it.
    level: float
    rate: float | None = None
    # How far its gradient, or the poisoned buffer, stood above their past.
    factor: float = 1.0
    keys: Sequence[Hashable] = ()
    module: str | None = None
    site: Site | None = None
    # What a rerun from before it showed. None if no rerun cured it.
    proof: str | None = None


def find(timeline: Timeline) -> Onset | None:
    moments = [each for each in timeline.moments if each.loss is not None]
    latest = moments[-1].objective if moments else None
    if (
        any(each.objective != latest for each in moments[-4:])
        and sum(each.objective == latest for each in moments) > _PAST
    ):
        moments = [each for each in moments if each.objective == latest]
    if len(moments) < 2:
        return None
    stride = max(1, round((moments[-1].step - moments[0].step) / max(1, moments[-1].updates - moments[0].updates)))
    stride = stride if moments[-1].updates else 1
    at, factor = _first_lasting_jump(moments, stride)
    if factor < _KICK:
        at, factor = _earlier_kick(moments, at, stride) or (at, factor)
    first = moments[at]
    past = moments[max(0, at - _PAST * stride) : at] or moments[:1]
    onset = Onset(first.step, first.updates, RATE, median(map(_loss, past)), first.rate, factor, _fastest(first, past))
    return _with_trigger(onset, timeline, moments, at, stride)


def _loss(moment: Moment) -> float:
    return _size(moment.loss)


def _size(value: float | None) -> float:
    return math.inf if value is not None and math.isnan(value) else abs(value or 0.0)


def _ratio(moment: Moment, past: Sequence[Moment], of: Callable[[Moment], float]) -> float:
    usual = sorted(map(of, past))[len(past) * 9 // 10]
    return of(moment) / usual if 0 < usual < math.inf else 1.0


def _first_lasting_jump(moments: list[Moment], stride: int) -> tuple[int, float]:
    """The earliest step that stands out, and after which the loss never settles at its old level again."""
    calm = _CALM_UPDATES * stride
    peaks = [sorted(map(_loss, moments[at : at + calm]))[-stride] for at in range(len(moments) - calm + 1)]
    for at in range(_FEWEST_PAST, len(moments)):
        past = moments[max(0, at - _PAST * stride) : at]
        if _loss(past[-1]) > _BLOWN_UP * _loss(moments[0]) > 0 and at < _PAST * stride:
            return 0, 1.0  # it left its first level at once, and no later step has a sound past to stand out from
        factor = max(
            _ratio(moments[at], past, lambda each: _size(each.gradient_norm)), _ratio(moments[at], past, _loss)
        )
        if factor >= _JUMP and min(peaks[at + 1 :], default=math.inf) > 2 * max(map(_loss, past[-calm:])):
            return at, factor
    # A slow climb begins where the loss was last near its lowest.
    lowest = min(peaks, default=_loss(moments[0]))
    is_early = not peaks or lowest > 2 * _loss(moments[0])
    return (0 if is_early else max(at for at, peak in enumerate(peaks) if peak <= 1.5 * lowest) + calm - 1), 1.0


def _earlier_kick(moments: list[Moment], at: int, stride: int) -> tuple[int, float] | None:
    for earlier in range(max(_FEWEST_PAST, at - _MOMENTUM_LASTS * stride), at):
        past = moments[max(0, earlier - _PAST * stride) : earlier]
        if (factor := _ratio(moments[earlier], past, lambda each: _size(each.gradient_norm))) >= _HUGE_KICK:
            return earlier, factor
    return None


def _with_trigger(onset: Onset, timeline: Timeline, moments: list[Moment], at: int, stride: int) -> Onset:
    def moved(moment: Moment, trigger: str, **fields: object) -> Onset:
        before = [each for each in moments if each.step < moment.step][-_PAST * stride :] or moments[:1]
        changes = {"step": moment.step, "updates": moment.updates, "rate": moment.rate, **fields}
        return replace(onset, trigger=trigger, level=min(onset.level, median(map(_loss, before))), **changes)  # type: ignore[arg-type]

    if (moments[-1].rate or 0) < 0:
        return moved(next(each for each in moments if (each.rate or 0) < 0), NEGATIVE_RATE)
    near = moments[max(0, at - _LEAD * stride) : at + 2]
    for event in reversed(timeline.events):
        if near[0].step <= event.step <= near[-1].step:
            return moved(timeline.at(event.step), event.kind, site=event.site, keys=event.keys or onset.keys)
    for before, moment in zip(near, near[1:]):
        if (moment.rate or 0) > 2 * (before.rate or 0) and before.updates > 1:
            return moved(moment, RATE_JUMP)
    if (poisoned := _poisoned(moments[: max(0, at - 1)], moments[max(0, at - 1)])) is not None:
        return moved(poisoned[0], BUFFER, keys=[poisoned[1]], factor=poisoned[2])
    if onset.factor >= _KICK and at:
        return replace(onset, trigger=BATCH)
    return replace(onset, trigger=WARM_UP) if (moments[at].rate or 0) > (near[0].rate or math.inf) else onset


def _poisoned(moments: list[Moment], last: Moment) -> tuple[Moment, Hashable, float] | None:
    """A buffer that leapt in one step, and was still high when the harm showed."""
    now = dict(zip(*last.buffers))
    for before, moment in zip(moments[_FEWEST_PAST:], moments[_FEWEST_PAST + 1 :]):
        if before.buffers.keys is moment.buffers.keys:
            for key, old, new in zip(moment.buffers.keys, before.buffers.values, moment.buffers.values):
                if 0 < _POISONED * old < new and now.get(key, 0) > _KICK * old:
                    return moment, key, new / old
    return None


def _fastest(moment: Moment, past: Sequence[Moment]) -> list[Hashable]:
    """The weight whose gradient stood furthest above its own past."""
    same: list[Norms] = [each.gradients for each in past if each.gradients.keys is moment.gradients.keys]
    usual = [median(column) for column in zip(*(each.values for each in same))]
    ratios = [(_size(now) / then, at) for at, (now, then) in enumerate(zip(moment.gradients.values, usual)) if then > 0]
    return [moment.gradients.keys[max(ratios)[1]]] if ratios else []
