"""Where each equation of a jaxpr stands in the user's program."""

from __future__ import annotations

from dataclasses import replace
from itertools import takewhile
from typing import Any, NamedTuple

from ...core.base.locations import site_of
from ...oplist.base.nodes import Place
from ...paths import PROBE_FOLDER
from ..base import internals

_CURVED = ("sqrt", "rsqrt", "cbrt", "pow", "integer_pow", "div", "log1p", "acos", "asin", "acosh", "atanh", "atan2",
           "erf_inv", "lgamma")  # fmt: skip
_RECOMPUTED = "rematted_computation"
_TAKES_MASKS = ("softmax", "log_softmax", "_softmax", "_softmax_deprecated", "logsumexp")


class ActiveRemedies(NamedTuple):
    place: Place
    # The equation whose derivative this is.
    forward: Any = None
    in_softmax: bool = False


class Places:
    def __init__(self) -> None:
        self._known: dict[tuple[int, ActiveRemedies | None], list[ActiveRemedies]] = {}
        # The latest equation that each stack of frames made in the forward pass.
        self._latest: dict[Any, Any] = {}

    def of(self, jaxpr: Any, outer: ActiveRemedies | None) -> list[ActiveRemedies]:
        key = id(jaxpr), outer and outer._replace(forward=None)
        if key not in self._known:
            self._known[key] = self._find(jaxpr, outer or ActiveRemedies(Place()))
        return self._known[key]

    def _find(self, jaxpr: Any, outer: ActiveRemedies) -> list[ActiveRemedies]:
        found, leader, leaders_frames, is_past_gradients = [], None, None, False
        for eqn in jaxpr.eqns:
            frames, scope = internals.frames_of(eqn), internals.scope_of(eqn)
            signature = tuple((id(code), offset) for code, offset in frames)
            place, forward = _place(eqn, frames, outer.place), None
            if _RECOMPUTED in internals.names_around(eqn):  # a checkpoint's second forward pass
                place, scope = replace(place, phase="forward"), internals.PRIMAL
            if scope == internals.BACKWARD or place.phase == "backward":
                place, forward = replace(place, phase="backward"), self._latest.get(signature)
            elif signature == leaders_frames and _is_factor(eqn, leader):
                place, forward = replace(place, phase="backward"), leader
            else:
                leader, leaders_frames = eqn, signature
                self._latest[signature] = eqn
                # Whatever follows a backward pass, outside any differentiation, is the update.
                if scope == internals.OUTSIDE and is_past_gradients:
                    place = replace(place, phase="update")
            is_past_gradients = is_past_gradients or scope == internals.BACKWARD
            in_softmax = outer.in_softmax or any(code.co_name in _TAKES_MASKS for code, _ in frames)
            found.append(ActiveRemedies(place, forward, in_softmax))
        return found


def _is_factor(eqn: Any, leader: Any) -> bool:
    """JAX computes an op's derivative, such as 0.5 / sqrt(x), right after the op and from the same frames."""
    if leader.primitive.name not in _CURVED:
        return False
    is_next_turn_of_a_loop = eqn.primitive is leader.primitive and eqn.invars[0] is not leader.invars[0]
    return not is_next_turn_of_a_loop


def _place(eqn: Any, frames: list[tuple[Any, int]], outer: Place) -> Place:
    inside = takewhile(lambda frame: not frame[0].co_filename.startswith(PROBE_FOLDER), frames)
    sites = [site for site in map(site_of, inside) if site is not None]
    site, inner_site = internals.LOCATOR.choose(sites)
    names = (name for name in internals.names_around(eqn) if name not in (_RECOMPUTED, "checkpoint"))
    module = ".".join(filter(None, (outer.module, *names))).replace("/", ".") or None
    callers = outer.callers | {(each.file, each.function) for each in sites}
    return Place(outer.phase, site or outer.site, inner_site or outer.inner_site, module, callers=callers)
