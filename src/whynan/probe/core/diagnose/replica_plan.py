"""The experiments on one process that drives several devices."""

from __future__ import annotations

from ..base.errors import NotRun
from ..replay.changes import OneDevice
from ..trace.graph import Op, Role, Value
from .facts import FINITE, NONFINITE, NOT_RUN, ONE_DEVICE
from .runner import ExperimentRunner


def examine_replicas(runner: ExperimentRunner) -> None:
    facts = runner.facts
    _note_thin_shard(runner)
    devices = sorted({op.device for op in runner.ops if not op.is_transfer and any(map(_is_weight, op.inputs))})
    if len(devices) < 2:
        return
    runner.experiment(ONE_DEVICE, "replaying on one device", OneDevice())
    if facts.op_check is not None and facts.op_check.is_faulty and facts.op_check.op.is_transfer:
        facts.bad_link = facts.op_check
    copies = [op for op in runner.ops if op.is_transfer and op.outputs]
    if facts.bad_link is not None or not copies:
        return
    largest = max(copies, key=lambda op: op.outputs[0].size)
    try:
        op_check = runner.do(
            "copying known values between the devices", lambda: runner.device.try_links(devices, largest)
        )
    except NotRun as reason:
        runner.record("links", NOT_RUN, str(reason))
        return
    facts.bad_link = op_check if op_check.broken else None
    runner.record("links", NONFINITE if op_check.broken else FINITE, op_check.detail)


def _is_weight(value: Value) -> bool:
    """A weight, or a replica's copy of one."""
    while value.producer is not None and value.producer.is_transfer and value.producer.inputs:
        value = value.producer.inputs[-1]
    return value.producer is None and value.given is not None and value.given.role is Role.WEIGHT


def _note_thin_shard(runner: ExperimentRunner) -> None:
    """The last batch of an epoch can leave a replica with one sample, or none, where the others have more."""
    shards: dict[int, int] = {}
    for op in runner.ops:
        samples = _samples_in(op)
        if op.replica is not None and samples is not None:
            shards.setdefault(op.replica, samples)
    faulty = runner.facts.origin.op if runner.facts.origin else None
    if faulty is not None and len(shards) > 1 and shards.get(faulty.replica or 0, 2) < 2 and faulty.replica is not None:
        runner.facts.thin_shard = faulty.replica, shards[faulty.replica]


def _samples_in(op: Op) -> int | None:
    return next((value.shape[0] for value in op.inputs if value.uses_batch and value.shape), None)
