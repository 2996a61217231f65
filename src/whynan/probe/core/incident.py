"""One bad step from start to end: explain it or hear it explained, then heal it or let it stand as the finding."""

from __future__ import annotations

import contextlib
import os
import platform
from dataclasses import replace
from typing import Any, Callable, Protocol

from .base.errors import NotRun
from .base.formats import Finding
from .base.settings import Settings
from .diagnose import finding, plan
from .diagnose.faulty_rank import OWN
from .diagnose.fix_trials import try_fixes
from .diagnose.rules.table import decide
from .diagnose.runner import ExperimentRunner
from .distributed.channel import RankChannel
from .distributed.consensus import Consensus
from .heal.policy import HealedStep, Healer, LiveStep, Refusal, RemedyPlan, as_skip
from .heal.remedy import ROLLBACK, SKIP, WITHOUT_SAMPLES, Remedy
from .record.snapshots import Snapshot
from .replay.protocols import CapsuleWriter, TakesBatches, lacking
from .rewind import Rewind

Experiments = Callable[[ExperimentRunner], None]
HEALING = "healing the step"
_MOST_SAMPLES_SAVED = 16


class Session(Protocol):
    """What an incident needs of the process that it happens in."""

    settings: Settings
    environment: dict[str, Any]
    rank: dict[str, Any] | None
    channel: RankChannel | None
    healer: Healer | None
    rewind: Rewind
    live: LiveStep | None
    finding: Finding | None

    def publish(self, found: Finding, activity: str | None, is_second_hand: bool = False) -> None: ...
    def healed(self, healed_step: HealedStep | None) -> None: ...
    def note(self, topic: str, text: str) -> None: ...
    def save(self) -> None: ...


class Incident:
    def __init__(
        self,
        session: Session,
        runner: ExperimentRunner,
        experiments: Experiments | None,
        amend: finding.Amendment | None,
    ) -> None:
        """With no `experiments`, the runner's facts already prove a fault."""
        self._session, self._runner, self._experiments, self._amend = session, runner, experiments, amend
        self._live: LiveStep | None = session.live
        self._consensus: Consensus | None = None
        self._remedy_plan: RemedyPlan | None = None
        self._capsule: dict[str, Any] | None = None
        self._sample_file: str | None = None
        self._is_explained = False

    def hold(self) -> bool:
        """Whether the step was healed."""
        session, live = self._session, self._live
        if session.channel is None or (live is not None and not live.is_shared):
            self._explain()
            if self._heal():
                return True
            if session.channel is None:
                return False
        self._consensus = Consensus(session.channel, self._runner)
        if self._consensus.open(is_proven=self._experiments is None or self._is_explained):
            try:
                self._explain()
            finally:
                self._consensus.finish_experiments()
        else:
            self._listen(self._consensus)
        return self._heal()

    def _explain(self) -> None:
        runner, consensus, healer = self._runner, self._consensus, self._session.healer
        may_heal = healer is not None and healer.refusal is None
        known = None
        if healer is not None and may_heal and self._live is not None and self._may_heal():
            try:
                known = healer.recognise(runner, self._live)
            except Refusal as refusal:
                healer.refusal = str(refusal)
        if known is None or not self._rate_limit(known):
            self._investigate()
            if healer is not None and may_heal and healer.refusal is None:
                self._choose_remedy()
        if self._remedy_plan is None or consensus is not None:
            self._publish(None)

    def _investigate(self) -> None:
        runner, consensus = self._runner, self._consensus
        runner.announce, runner.may_scan = self._publish, True
        self._publish("starting the experiments")
        if consensus is not None:
            consensus.experiment_together(self._give_up)
        if self._is_explained:
            return
        if consensus is None or consensus.faulty_rank.kind == OWN:
            if self._experiments is not None:
                self._experiments(runner)
            self._save_capsule()
            self._save_samples()
        try_fixes(runner)
        self._is_explained = True

    def _may_heal(self) -> bool:
        faulty_rank = self._consensus.faulty_rank if self._consensus else None
        return self._live is not None and (faulty_rank is None or (faulty_rank.together and faulty_rank.kind == OWN))

    def _choose_remedy(self) -> None:
        healer = self._session.healer
        assert healer is not None
        self._publish(HEALING)
        healer.can_roll_back = self._session.rewind.after_rollback is not None
        try:
            if self._live is None:
                raise Refusal("it showed only after the step could be redone")
            remedy_plan = healer.choose_remedy(self._runner, self._live)
            if not self._may_heal():
                raise Refusal("not every rank stopped at this step")
        except Refusal as refusal:
            healer.refusal = str(refusal)
        else:
            self._rate_limit(remedy_plan)
        self._publish(HEALING)

    def _rate_limit(self, remedy_plan: RemedyPlan) -> bool:
        healer = self._session.healer
        assert healer is not None
        try:
            self._remedy_plan = healer.rate_limit(remedy_plan, self._runner.facts.symptom.step)
        except Refusal as refusal:
            healer.refusal = str(refusal)
        return self._remedy_plan is not None

    def _publish(self, activity: str | None) -> None:
        found = finding.to_json(self._runner.facts)
        found["capsule"], found["sample_file"] = self._capsule, self._sample_file
        self._place(found)
        if self._amend is not None:
            self._amend(found)
        remedy = self._remedy_plan.to_word() if self._remedy_plan and activity is None else None
        if self._is_explained or remedy is None:
            self._session.publish(found, HEALING if remedy else activity)
        if self._consensus is not None:
            self._consensus.announce(found, activity, remedy)

    def _place(self, found: Finding) -> None:
        """Name the machine and the card, unless the fault is no single rank's."""
        session, faulty_rank = self._session, self._runner.facts.faulty_rank
        cards = session.environment.get("devices") or []
        if faulty_rank is not None and faulty_rank.kind != OWN:
            return
        if session.rank is not None:
            found["rank"], found["host"] = session.rank["rank"], platform.node()
            found["device"] = found["device"] or (cards[0]["device"] if len(cards) == 1 else None)
        found["device_uuid"] = next((card["uuid"] for card in cards if card["device"] == found["device"]), None)

    def _listen(self, consensus: Consensus) -> None:
        session, healer = self._session, self._session.healer

        def adopt(found: Finding, activity: str | None, remedy: dict[str, Any] | None) -> None:
            if healer is not None and remedy is not None:
                self._remedy_plan = healer.adopt(remedy, found)
            else:
                session.publish(found, activity, is_second_hand=True)

        if healer is None:
            adopt(finding.to_json(self._runner.facts), f"waiting for rank {consensus.faulty_rank.lead_rank}", None)
        consensus.experiment_together(self._give_up)
        trouble = consensus.listen(adopt)
        if trouble is not None:
            session.note("partial", trouble)
            session.publish(session.finding or finding.to_json(self._runner.facts), "listening", is_second_hand=True)

    def _heal(self) -> bool:
        session, healer, live, remedy_plan = self._session, self._session.healer, self._live, self._remedy_plan
        if healer is None or remedy_plan is None:
            return False
        self._remedy_plan, trouble = None, None
        self._runner.recorded.deadline = float("inf")  # the budget is for experiments
        try:
            if live is None:
                raise NotRun("it showed only after the step could be redone")
            remedy_plan = self._prepare(remedy_plan, live, healer)
        except (NotRun, Refusal) as reason:
            trouble = f"the remedy failed: {reason}"
        if self._consensus is not None and not self._consensus.all_agree(trouble is None):
            trouble = trouble or "the remedy failed on another rank"
        if trouble is not None or live is None:
            healer.refusal = trouble
            self._stand_as_finding()
            return False
        facts = self._runner.facts
        session.healed(redone := live.commit())
        if redone is None and remedy_plan.remedy.action not in (SKIP, ROLLBACK):  # it was bad again on some rank
            remedy_plan = replace(remedy_plan, remedy=as_skip(remedy_plan.remedy), count=0, steps=[], samples={})
        if (snapshot := self._snapshot_for(remedy_plan)) is not None:
            session.rewind.roll_back(snapshot, facts.symptom.step + 1, facts.symptom.updates)
            healer.rolled_back(facts.symptom.updates)
        healer.record(remedy_plan, facts.symptom.step, facts.samples)
        if self._consensus is not None:
            self._consensus.close()
        session.save()
        return True

    def _prepare(self, remedy_plan: RemedyPlan, live: LiveStep, healer: Healer) -> RemedyPlan:
        """Returns what was prepared. A step that cannot be redone without its samples is skipped."""
        runner, consensus = self._runner, self._consensus
        if remedy_plan.remedy.action == ROLLBACK:
            if self._snapshot_for(remedy_plan) is None:
                raise NotRun("this rank has no snapshot of that step")
            live.prepare(as_skip(remedy_plan.remedy), runner.recorded, None)
            if remedy_plan.rate is not None:
                live.prepare(Remedy.from_json(remedy_plan.rate), runner.recorded, None)
            return remedy_plan
        if remedy_plan.remedy.action != WITHOUT_SAMPLES:
            live.prepare(remedy_plan.remedy, runner.recorded, None)
            return remedy_plan
        if consensus is not None and not consensus.leads and consensus.rank_report.is_bad:
            runner.may_scan = False
            runner.trace()
            if runner.facts.origin is not None:
                plan.find_samples(runner, runner.facts.origin)
        with contextlib.suppress(NotRun):
            live.prepare(remedy_plan.remedy, runner.recorded, runner.facts.sound_batch)
            return remedy_plan
        skip = live.tailor(as_skip(remedy_plan.remedy), runner.recorded)
        if skip is None:
            raise NotRun("this step cannot be undone")
        skipping = replace(remedy_plan, remedy=skip, count=0, steps=[], samples={})
        live.prepare(healer.rate_limit(skipping, runner.facts.symptom.step).remedy, runner.recorded, None)
        return skipping

    def _snapshot_for(self, remedy_plan: RemedyPlan) -> Snapshot | None:
        return next(
            (each for each in self._session.rewind.snapshots.kept if each.step == remedy_plan.remedy.step), None
        )

    def _stand_as_finding(self) -> None:
        is_listener = self._consensus is not None and not self._consensus.leads
        if is_listener:
            self._session.publish(
                self._session.finding or finding.to_json(self._runner.facts), None, is_second_hand=True
            )
            return
        if self._consensus is None:
            self._investigate()
        self._publish(None)

    def _give_up(self) -> None:
        self._session.note("partial", "A test that needs every rank did not return, so this report is partial.")
        self._session.save()

    def _save_samples(self) -> None:
        facts, recorded = self._runner.facts, self._runner.recorded
        if facts.samples and not facts.records and isinstance(recorded, TakesBatches) and decide(facts).cause == "data":
            stem = os.path.join(self._session.settings.run_folder, f"samples-{os.getpid()}-{facts.symptom.step}")
            with contextlib.suppress(NotRun, OSError):
                self._sample_file = recorded.save_samples(stem, facts.samples[:_MOST_SAMPLES_SAVED])

    def _save_capsule(self) -> None:
        session, runner = self._session, self._runner
        if not session.settings.budget_seconds or runner.facts.symptom.kind:
            return
        runner.announce("saving the capsule")
        manifest = finding.capsule_manifest(runner.facts)
        folder = os.path.join(session.settings.run_folder, f"capsule-{os.getpid()}")
        folder += f"-{runner.facts.symptom.step}" * os.path.exists(folder)
        try:
            if not isinstance(runner.recorded, CapsuleWriter):
                raise lacking(runner.recorded)
            self._capsule = runner.recorded.save_capsule(
                folder, runner.facts.faulty_op(manifest["finding"]["cause"]), manifest
            )
        except (NotRun, OSError) as reason:
            self._capsule = {"path": None, "script": None, "left_out": {"all": str(reason)}}
