"""The experiments on one process that drives several devices."""

from __future__ import annotations

from ..base.errors import NotRun
from ..replay.changes import OneDevice
from ..trace.graph import Op, Role, Value
from .facts import FINITE, NONFINITE, NOT_RUN, ONE_DEVICE
from .runner import Bench


def examine_replicas(bench: Bench) -> None:
    facts = bench.facts
    _note_thin_shard(bench)
    devices = sorted({op.device for op in bench.ops if not op.is_transfer and any(map(_is_weight, op.inputs))})
    if len(devices) < 2:
        return
    bench.experiment(ONE_DEVICE, "replaying on one device", OneDevice())
    if facts.trial is not None and facts.trial.is_faulty and facts.trial.op.is_transfer:
        facts.bad_link = facts.trial
    copies = [op for op in bench.ops if op.is_transfer and op.outputs]
    if facts.bad_link is not None or not copies:
        return
    largest = max(copies, key=lambda op: op.outputs[0].size)
    try:
        trial = bench.do("copying known values between the devices", lambda: bench.lab.try_links(devices, largest))
    except NotRun as reason:
        bench.record("links", NOT_RUN, str(reason))
        return
    facts.bad_link = trial if trial.broken else None
    bench.record("links", NONFINITE if trial.broken else FINITE, trial.detail)


def _is_weight(value: Value) -> bool:
    """A weight, or a replica's copy of one."""
    while value.producer is not None and value.producer.is_transfer and value.producer.inputs:
        value = value.producer.inputs[-1]
    return value.producer is None and value.given is not None and value.given.role is Role.WEIGHT


def _note_thin_shard(bench: Bench) -> None:
    """The last batch of an epoch can leave a replica with one sample, or none, where the others have more."""
    shards: dict[int, int] = {}
    for op in bench.ops:
        samples = _samples_in(op)
        if op.replica is not None and samples is not None:
            shards.setdefault(op.replica, samples)
    guilty = bench.facts.origin.op if bench.facts.origin else None
    if guilty is not None and len(shards) > 1 and shards.get(guilty.replica or 0, 2) < 2 and guilty.replica is not None:
        bench.facts.thin_shard = guilty.replica, shards[guilty.replica]


def _samples_in(op: Op) -> int | None:
    return next((value.shape[0] for value in op.inputs if value.uses_batch and value.shape), None)
