"""Everything that was observed about a bad step. The verdict is a pure function of this."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from ..base.locations import Site
from ..data.left_out import summary_for
from ..data.sources import Record
from ..detect.symptom import Symptom
from ..record.history import Growth
from ..record.snapshots import Snapshot
from ..replay.changes import OtherBatch, OtherKernel, Rerun, WithoutSamples
from ..replay.results import Advice, Batch, OpCheck, SetUp
from ..trace.failure_kinds import SPREADS, Failure, Kind
from ..trace.graph import LARGEST, Op
from ..trace.origin import Origin
from ..trace.random_draws import Draw
from .faulty_rank import FaultyRank
from .onset import Onset

FINITE, NONFINITE, NOT_RUN = "finite", "nonfinite", "not_run"
RERUN, STANDARDISED, OLD_WEIGHTS = "rerun", "standardised", "old_weights"
RECORDS, SCANNING = "records", "scanning the data set"
TRACE, REPLAY, WITHOUT_SAMPLES, RESET_STATE = "trace", "replay", "without_samples", "reset_state"
CPU, OP_ON_DEVICE, OP_ON_CPU, AUDIT, REPEAT, UNCOMPILED = (
    "cpu",
    "op_on_device",
    "op_on_cpu",
    "audit",
    "repeat",
    "uncompiled",
)
COLLECTIVE, COMM_HOOK, OWN_GRADIENTS, ONE_DEVICE = "collective", "comm_hook", "own_gradients", "one_device"
LOWER_RATE = "lower_rate"
MACHINE_CAUSES = ("backend", "hardware", "distributed")
# A larger share of bad records is a fault of their preparation, and leaving them out would change the task.
MOST_OF_RECORDS = 0.25
PROVEN, LIKELY, POSSIBLE = "proven", "likely", "possible"


@dataclass(frozen=True)
class Verdict:
    cause: str
    confidence: str
    summary: str
    # The id of the rule that decided.
    rule: str = ""


@dataclass(frozen=True)
class Experiment:
    name: str
    outcome: str
    detail: str = ""


@dataclass(frozen=True)
class Fix:
    summary: str
    code: str | None = None
    tried: bool = False
    verified: bool = False
    # What the trial showed, or why there was none.
    detail: str = ""
    # What makes it in the unchanged script, as the remedies file holds it.
    remedy: dict[str, Any] | None = None
    # Or as edits of the source, of which the host makes the patch.
    edits: list[dict[str, Any]] | None = None
    patch: str | None = None


@dataclass
class Scan:
    # The class of the data set, and its length. That of a stream is known once it has ended.
    dataset: str
    total: int | None
    checked: int
    records: list[Record]
    # Records or batches that failed at some draws only, or in another way.
    unsteady: int = 0
    is_complete: bool = False
    stopped_because: str | None = None

    @property
    def are_few(self) -> bool:
        return (
            len(self.records) <= max(3, MOST_OF_RECORDS * self.checked)
            or self.checked == len(self.records) != self.total
        )

    def to_json(self) -> dict[str, Any]:
        counts = {"checked": self.checked, "total": self.total, "unsteady": self.unsteady, "complete": self.is_complete}
        records = [record.to_json() for record in self.records]
        return {"dataset": self.dataset, **counts, "stopped_because": self.stopped_because, "records": records}

    def to_remedy(self, framework: str) -> dict[str, Any] | None:
        if not self.records or not self.are_few:
            return None
        what = {"dataset": self.dataset, "size": self.total, "records": [record.to_json() for record in self.records]}
        summary = summary_for(self.dataset, len(self.records))
        return {"action": "leave_out", "framework": framework, "summary": summary, **what}


@dataclass
class Facts:
    symptom: Symptom
    growth: Growth
    framework: str = ""
    progress: dict[str, Any] | None = None
    origin: Origin | None = None
    failure: Failure | None = None
    is_in_loss: bool = False
    is_in_loop: bool = False
    draw: Draw | None = None
    batch: Batch = field(default_factory=Batch)
    samples: list[int] | None = None
    # The step is sound with this change to its batch.
    sound_batch: WithoutSamples | OtherBatch | None = None
    records: list[Record] = field(default_factory=list)
    # The records are sound each by itself, and not in one batch.
    fails_only_together: bool = False
    scan: Scan | None = None
    collate_site: Site | None = None
    bad_state: list[str] = field(default_factory=list)
    set_up: SetUp = field(default_factory=SetUp)
    # Fixes that need no replay to be found.
    suggestions: list[Advice] = field(default_factory=list)
    # For a blow-up: where it began, the snapshot before that, and the reruns from there that were sound.
    onset: Onset | None = None
    snapshot: Snapshot | None = None
    cures: list[Rerun] = field(default_factory=list)
    extreme_samples: list[int] = field(default_factory=list)
    poisoned: str | None = None
    layers: dict[str, Any] | None = None
    # How far a loss that is still finite stands above its past.
    rise: float = 0.0
    is_device_suspect: bool = False
    # A bad record beside a normal one.
    comparison: dict[str, Any] | None = None
    experiments: list[Experiment] = field(default_factory=list)
    fixes: list[Fix] = field(default_factory=list)
    # The loss in the wider dtype, where that replay came out finite.
    wide_loss: float | None = None
    # Only a part of the step could be run in that dtype.
    is_cured_in_part: bool = False
    same_loss: bool = False
    # The step's own loss was finite, and the replay's is not.
    replay_fails_sooner: bool = False
    magnitudes: list[dict[str, Any]] = field(default_factory=list)
    worst_conditioned: Op | None = None
    device: str | None = None
    can_check_ops: bool = True
    op_check: OpCheck | None = None
    # An op that proved faulty, in a step that fails for another reason.
    side_fault: OpCheck | None = None
    lone_gradient: Op | None = None
    curing_kernel: OtherKernel | None = None
    # The loss with that kernel, or uncompiled.
    cured_loss: float | None = None
    miscompiled: bool = False
    faulty_optimisation: str | None = None
    miscompiled_op: Op | None = None
    compiled_site: Site | None = None
    # An earlier spike of the gradients or the weights that no replay repeated.
    unexplained_spike: str | None = None
    # In a job of several ranks: what they agreed on, and the collective that merges their gradients.
    faulty_rank: FaultyRank | None = None
    reduction: str = ""
    stage: tuple[int, int] | None = None
    # In a process with several devices: a copy that arrives damaged, and a replica with its count of samples.
    bad_link: OpCheck | None = None
    thin_shard: tuple[int, int] | None = None

    @property
    def has_faulty_op(self) -> bool:
        return self.op_check is not None and self.op_check.is_faulty

    @property
    def is_overflow_of_a_sum(self) -> bool:
        held = self.growth.gradients.now * (self.symptom.loss_scale or 1)
        return self.symptom.is_half_sum and held >= LARGEST["float16"] / 10

    @property
    def is_spread_of_a_lone_sample(self) -> bool:
        """Then the size of the batch is at fault, and no value in it."""
        op = self.origin.op if self.origin else None
        is_singular = self.failure is not None and self.failure.kind is Kind.SINGULAR
        return is_singular and op is not None and op.kind in SPREADS and self.batch.size == 1 and self.symptom.step > 0

    def faulty_op(self, cause: str) -> Op | None:
        if cause == "distributed":
            return self.bad_link.op if self.bad_link else None
        if cause in ("backend", "hardware") or (cause == "unknown" and self.has_faulty_op):
            found = (
                self.op_check.op if self.op_check and self.has_faulty_op else self.lone_gradient or self.miscompiled_op
            )
            if found is not None:
                return found
        return self.origin.value.producer if self.origin else None

    def outcome(self, name: str) -> str:
        return next((done.outcome for done in self.experiments if done.name == name), NOT_RUN)

    @property
    def curing_dtype(self) -> str | None:
        return next((dtype for dtype in ("float32", "float64") if self.outcome(dtype) == FINITE), None)
