"""Follow a bad value back to where it began. The first non-finite tensor of a step is often an innocent mask."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from ..base.locations import Site
from .graph import LARGEST, Input, Op, Role, Value

ALLOCATIONS = frozenset({"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "empty_permuted"})
_TAKES_MASKS = ("softmax", "logsumexp", "attention")


@dataclass(frozen=True)
class Origin:
    """`op` made `value` from sound operands; or `value` was given, and `op` is the first to use it."""

    value: Value
    op: Op | None
    # The ops that carried it to the symptom, in order.
    path: tuple[Op, ...] = ()
    # A deliberate infinity that `op` turned into harm.
    mask: Value | None = None

    @property
    def given(self) -> Input | None:
        return None if self.value.producer else self.value.given or Input(Role.CONSTANT)

    @property
    def may_come_from(self) -> Site | None:
        """Where a model made a bad value that may have come here by a way outside the framework."""
        source = self.value.producer or self.value.given
        return source.may_come_from if source else None


def find_origin(symptom: Value) -> Origin:
    # For each value reached, the op that used it and the value that this gave.
    led_to: dict[Value, Value | None] = {symptom: None}
    sources, unvisited = [], [symptom]
    while unvisited:
        value = unvisited.pop()
        carriers = _carriers(value)
        if not carriers or _is_written_constant(value):
            sources.append(value)
        for carrier in carriers:
            if carrier not in led_to:
                led_to[carrier] = value
                unvisited.append(carrier)
    return min((_origin_at(source, led_to) for source in sources), key=_innocence)


def garbage_behind(origin: Origin) -> Origin | None:
    """The earliest use of a weight that looks uninitialised, among the ops that the origin depends on."""
    found = [(op, value) for op, value, given in _givens_behind(origin) if given.is_garbage]
    op, value = min(found, key=lambda use: use[0].index, default=(None, None))
    return Origin(value, op) if value else None


def swallowed_behind(origin: Origin, operands: Iterable[Value]) -> list[tuple[Origin, Op]]:
    """Bad values of the batch that went into these operands as finite numbers, each with the op that made them so."""
    found: dict[Value, tuple[Origin, Op]] = {}
    unvisited = [value for value in operands if not value.bad] if origin.mask is None else []
    seen: set[Op] = set()
    while unvisited:
        value = unvisited.pop()
        op = value.producer
        if op is None or op in seen or value.dtype not in LARGEST:
            continue
        seen.add(op)
        unvisited += op.inputs
        for operand in op.inputs if not value.bad else ():
            source = find_origin(operand) if operand.bad else None
            if source and source.given and source.given.role is Role.BATCH and not _is_meant(op, operand, source.value):
                path = (*source.path, op, *filter(None, [origin.op]), *origin.path)
                found[source.value] = replace(source, op=source.op or op, path=path), op
    return sorted(found.values(), key=lambda pair: pair[1].index)


def _is_meant(swallower: Op, operand: Value, source: Value) -> bool:
    """The script knows of the bad value: it masks a missing label, or uses an infinity as a mask or a bound."""
    makers = [value.producer for value in swallower.inputs if value.producer and not value.bad]
    deciders = (*swallower.inputs, *(value for maker in makers for value in maker.inputs))
    if "nan" in swallower.kind.lower() or any(value.dtype == "bool" for value in deciders):
        return True
    is_mask = not source.posinf and any(name in swallower.kind for name in (*_TAKES_MASKS, "exp"))
    return not source.nan and (is_mask or not operand.uses_weights)


def rests_on_earlier_work(origin: Origin) -> bool:
    """No replay repeats that work, so a wider dtype cannot undo its rounding."""
    return any(given.role is Role.UNTRACED for _, _, given in _givens_behind(origin))


def corrupted_a_kept_result(origin: Origin, batch_size: int) -> bool:
    """Outside the graph, on a model's output, and with no row for each sample: class centres, a memory bank."""
    op, rows = origin.value.producer, origin.value.shape[0] if origin.value.shape else 0
    if op is None or not op.prepares_batch or not any(value.uses_weights for value in op.inputs):
        return False
    return bool(batch_size and rows % batch_size)


def is_a_lone_number(operands: Iterable[Value]) -> bool:
    """Floats that came one at a time, as from a schedule. A count or a mean is made of many, or is an integer."""
    unvisited, seen = list(operands), set()
    while unvisited:
        value = unvisited.pop()
        op = value.producer
        if value.size != 1 or (value.uses_batch and value.dtype not in LARGEST):
            return False
        # An op with a larger result made a table, of which this is one entry.
        if op is not None and op not in seen and any(output.size == 1 for output in op.outputs):
            seen.add(op)
            unvisited += op.inputs
    return True


def _givens_behind(origin: Origin) -> Iterator[tuple[Op, Value, Input]]:
    seen = {origin.value.producer}
    unvisited = list(filter(None, seen))
    while unvisited:
        op = unvisited.pop()
        for value in op.inputs:
            if value.producer is None and value.given is not None:
                yield op, value, value.given
            elif value.producer is not None and value.producer not in seen:
                seen.add(value.producer)
                unvisited.append(value.producer)


def _carriers(value: Value) -> list[Value]:
    """The operands that could have handed `value` its NaN or Inf."""
    if value.producer is None:
        return []
    bad = [operand for operand in value.producer.inputs if operand.bad]
    if value.nan:
        return [operand for operand in bad if operand.nan] or bad
    return [operand for operand in bad if operand.posinf or operand.neginf]


def _is_written_constant(value: Value) -> bool:
    return value.producer is not None and not all(map(math.isfinite, value.producer.scalars))


def _origin_at(source: Value, led_to: dict[Value, Value | None]) -> Origin:
    downstream = []
    value = led_to[source]
    while value is not None:
        downstream.append(value)
        value = led_to[value]
    path = tuple(value.producer for value in downstream if value.producer)
    harm = _where_mask_does_harm(source, downstream)
    if harm is not None:
        return Origin(harm, harm.producer, path[downstream.index(harm) + 1 :], mask=source)
    return Origin(source, source.producer or next(iter(path), None), path)


def _where_mask_does_harm(source: Value, downstream: list[Value]) -> Value | None:
    if source.nan or not downstream or _is_fed_to_a_layer(source, downstream):
        return None
    first_nan = next((value for value in downstream if value.nan), None)
    is_constant = source.producer is None and (source.given is None or source.given.role is Role.CONSTANT)
    meets_softmax = first_nan and first_nan.producer and any(name in first_nan.producer.kind for name in _TAKES_MASKS)
    is_given_mask = source.producer is None and not source.posinf and meets_softmax
    if not (_is_written_constant(source) or is_constant or is_given_mask):
        return None
    return first_nan or next((value for value in downstream if value.size == 1), downstream[-1])


def _is_fed_to_a_layer(source: Value, downstream: list[Value]) -> bool:
    """An infinity that data code wrote into a feature is no mask."""
    if source.producer is None or not source.producer.prepares_batch:
        return False
    user = _first_in_graph(value.producer for value in downstream if value.producer)
    return user is not None and any(value.given and value.given.role is Role.WEIGHT for value in user.inputs)


def _first_in_graph(path: Iterable[Op]) -> Op | None:
    return next((op for op in path if not op.prepares_batch), None)


def is_part_of_the_loss(origin: Origin, ops: Iterable[Op]) -> bool:
    """Work on the labels needs no gradient, as data code does not. Its place tells: beside the model's output."""
    op, user, first = origin.op, _first_in_graph(origin.path), _first_in_graph(ops)
    if op is None or user is None or first is None:
        return False
    meets_output = any(value.producer is not None and value.uses_weights for value in user.inputs)
    return meets_output and (first.index < op.index or str(user.site) == str(op.site))


def is_in_a_loop(origin: Origin, ops: Iterable[Op]) -> bool:
    """Twice is no loop: a symmetric loss does that on one line."""
    op = origin.op
    return op is not None and sum(other.name == op.name and other.site == op.site for other in ops) > 2


def _innocence(origin: Origin) -> tuple[bool, bool, bool, int]:
    """Masks are the least suspect, then what looks like one: only -inf, and independent of the weights."""
    value = origin.value
    only_neginf = not (value.nan or value.posinf)
    order = origin.op.index if origin.op else 0
    return origin.mask is not None, only_neginf and not value.uses_weights, only_neginf, order
