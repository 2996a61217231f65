"""The script has ended. If a NaN killed it before any check of ours, explain that NaN."""

from __future__ import annotations

import linecache
import re
import traceback
from collections.abc import Iterator
from types import FrameType

from torch import Tensor

from ...core.base import process
from ..base import devices, internals, measure
from ..base.arguments import tensors_in
from ..record.calls import Call, Held, Link, site_key, with_ancestors
from ..record.program import Program
from ..replay import refetch
from . import domain_errors
from .backward import Watch

_SPEAKS_OF_NAN = re.compile(
    r"(?<![a-z])(is_?)?(nans?|infs?|infinit[ey]|(non-?)?finite)(?![a-z])"
    r"|invalid (values|numeric)|between 0 and 1|positive.definite|failed to converge|loss.scale",
    re.IGNORECASE,
)


def examine(watch: Watch) -> None:
    watch.updates.measure_again()
    if watch.session.finding is not None:
        watch.updates.check_weights_updated_by_hand()
        return
    error = process.fatal_error()
    if error is not None and devices.has_asserted(error):
        raise error  # as any read of the device would
    watch.report_doubted_loss()
    blames_nan = error is not None and _blames_nan(error)
    watch.bad_steps.triage.finish(blames_nan)
    watch.updates.check_weights_updated_by_hand()
    if watch.session.finding is not None:
        return
    if error is None or blames_nan or isinstance(error, AssertionError):
        _examine_last_loss(watch, blames_nan)
    if error is not None and watch.session.finding is None:
        program = _program_that_raised(watch, error, blames_nan)
        if program is not None:
            what = f"the script raised {type(error).__name__} over a value that was not finite"
            bad_step = watch.bad_steps.make(program, "forward", what, program.calls[-1].where)
            if bad_step.recorded.shows_nonfinite():
                is_refusal = isinstance(error, internals.SolverError) and not bad_step.recorded.traced_nonfinite
                watch.bad_steps.triage.report(bad_step, what="a solver rejected its matrix" if is_refusal else what)
    if error is not None and watch.session.finding is None:
        domain_errors.examine(watch.bad_steps, error)


def _blames_nan(error: BaseException) -> bool:
    if isinstance(error, (FloatingPointError, internals.SolverError)) or _SPEAKS_OF_NAN.search(str(error)):
        return True
    # An assert or a raise may say nothing, and leave it to the test on the same or the previous line.
    frames = _frames(error)
    if not frames or ("raise" not in _line(*frames[0]) and "assert" not in _line(*frames[0])):
        return False
    frame, line = frames[0]
    return bool(_SPEAKS_OF_NAN.search(_line(frame, line - 1) * ("raise" in _line(frame, line)) + _line(frame, line)))


def _examine_last_loss(watch: Watch, blames_nan: bool) -> None:
    if watch.tape.last_scalar is None:
        return
    link, value = watch.tape.last_scalar
    if link.call is None or measure.is_finite(value):
        return
    is_first_loss = (
        not watch.session.steps and watch.optimizers.any_was_made and watch.last_inspected == link.call.order
    )
    # Another scalar may be a metric, and a mean of nothing.
    if blames_nan or site_key(link.call) in watch.loss_sites or is_first_loss:
        watch.report_loss(link, value)


def _program_that_raised(watch: Watch, error: BaseException, blames_nan: bool) -> Program | None:
    tape = watch.tape
    failed = tape.failed_call
    if failed is not None and failed.failure is type(error) and (blames_nan or isinstance(error, AssertionError)):
        return Program(with_ancestors([failed])).add_preparation(tape.recent_calls)
    calls = tape.recent_calls.calls()
    again = refetch.repeat_failure(watch.loaders, error, tape.next_order()) if blames_nan else None
    if again is not None:
        error, calls = again[0], [*calls, *again[1]]
    for tensor in _tensors_near(error, blames_nan):
        if measure.is_finite(tensor):
            continue
        link = tape.link_to(tensor) if internals.node_of(tensor) is not None else _link_outside_graph(calls, tensor)
        if link is not None and link.call is not None:
            program = Program(with_ancestors([link.call]), goal=link)
            return program.follow(program.calls, calls)
    return None


def _tensors_near(error: BaseException, blames_nan: bool) -> Iterator[Tensor]:
    """Those that the failing lines name, innermost first, then the other locals if the error speaks of NaN."""
    frames = _frames(error) if blames_nan else _frames(error)[:1] * isinstance(error, AssertionError)
    for frame, line in frames:
        named = set(re.findall(r"\w+", _line(frame, line)))
        is_function = frame.f_locals is not frame.f_globals
        for name, value in sorted(frame.f_locals.items(), key=lambda local: local[0] not in named):
            if name in named or (blames_nan and is_function):
                yield from (
                    t
                    for t in tensors_in(value)
                    if blames_nan or (internals.node_of(t) is not None and measure.has_nan(t))
                )


def _link_outside_graph(calls: list[Call], tensor: Tensor) -> Link | None:
    seen = Held(tensor)
    made = ((call, slot) for call in reversed(calls) for slot, held in call.results.items() if held.is_read_as(seen))
    return next((Link(call, slot) for call, slot in made if call.held or call.links), None)


def _frames(error: BaseException) -> list[tuple[FrameType, int]]:
    return list(traceback.walk_tb(error.__traceback__))[::-1]


def _line(frame: FrameType, line: int) -> str:
    return linecache.getline(frame.f_code.co_filename, line)
