"""One bad step from start to end: explain it or hear it explained, then heal it or let it stand as the finding."""

from __future__ import annotations

import os
import platform
from typing import Any, Callable, Protocol

from .base.errors import NotRun
from .base.settings import Settings
from .diagnose import finding, plan
from .diagnose.faulty_rank import OWN
from .diagnose.runner import Bench
from .distributed.channel import Council
from .distributed.consensus import Hearing
from .heal.policy import Healer, Mended, Patient, Refusal, Treatment
from .heal.remedy import Remedy

Experiments = Callable[[Bench], None]
HEALING = "healing the step"


class Session(Protocol):
    """What an incident needs of the process that it happens in."""

    settings: Settings
    environment: dict[str, Any]
    rank: dict[str, Any] | None
    council: Council | None
    healer: Healer | None
    patient: Patient | None
    finding: dict[str, Any] | None

    def publish(self, found: dict[str, Any], activity: str | None, is_hearsay: bool = False) -> None: ...
    def healed(self, mended: Mended | None) -> None: ...
    def note(self, topic: str, text: str) -> None: ...
    def save(self) -> None: ...


class Inquest:
    def __init__(
        self, session: Session, bench: Bench, experiments: Experiments | None, amend: finding.Amendment | None
    ) -> None:
        """With no `experiments`, the bench's facts already prove a fault."""
        self._session, self._bench, self._experiments, self._amend = session, bench, experiments, amend
        self._patient: Patient | None = session.patient
        self._hearing: Hearing | None = None
        self._treatment: Treatment | None = None
        self._capsule: dict[str, Any] | None = None
        self._is_explained = False

    def hold(self) -> bool:
        """Whether the step was healed."""
        session, patient = self._session, self._patient
        if session.council is None or (patient is not None and not patient.is_shared):
            self._explain()
            if self._heal():
                return True
            if session.council is None:
                return False
        self._hearing = Hearing(session.council, self._bench)
        if self._hearing.open(is_proven=self._experiments is None or self._is_explained):
            self._explain()
        else:
            self._listen(self._hearing)
        return self._heal()

    def _explain(self) -> None:
        bench, hearing, healer = self._bench, self._hearing, self._session.healer
        may_heal = healer is not None and healer.refusal is None
        known = healer.recognise(bench) if healer and may_heal and self._may_treat() else None
        if known is None or not self._ration(known):
            self._investigate()
            if healer is not None and may_heal and healer.refusal is None:
                self._prescribe()
        if self._treatment is None or hearing is not None:
            self._publish(None)

    def _investigate(self) -> None:
        bench, hearing = self._bench, self._hearing
        bench.announce = self._publish
        self._publish("starting the experiments")
        if hearing is not None:
            hearing.experiment_together(self._give_up)
        if self._is_explained:
            return
        if hearing is None or hearing.ruling.kind == OWN:
            if self._experiments is not None:
                self._experiments(bench)
            self._save_capsule()
        plan.try_fixes(bench)
        self._is_explained = True

    def _may_treat(self) -> bool:
        ruling = self._hearing.ruling if self._hearing else None
        return self._patient is not None and (ruling is None or (ruling.together and ruling.kind == OWN))

    def _prescribe(self) -> None:
        healer = self._session.healer
        assert healer is not None
        self._publish(HEALING)
        try:
            if self._patient is None:
                raise Refusal("it showed only after the step could be redone")
            treatment = healer.prescribe(self._bench, self._patient)
            if not self._may_treat():
                raise Refusal("not every rank stopped at this step")
        except Refusal as refusal:
            healer.refusal = str(refusal)
        else:
            self._ration(treatment)
        self._publish(HEALING)

    def _ration(self, treatment: Treatment) -> bool:
        healer = self._session.healer
        assert healer is not None
        try:
            self._treatment = healer.ration(treatment, self._bench.facts.sighting.step)
        except Refusal as refusal:
            healer.refusal = str(refusal)
        return self._treatment is not None

    def _publish(self, activity: str | None) -> None:
        found = {**finding.to_json(self._bench.facts), "capsule": self._capsule}
        self._place(found)
        if self._amend is not None:
            self._amend(found)
        remedy = self._treatment.remedy.to_json() if self._treatment and activity is None else None
        if self._is_explained or remedy is None:
            self._session.publish(found, HEALING if remedy else activity)
        if self._hearing is not None:
            self._hearing.announce(found, activity, remedy)

    def _place(self, found: dict[str, Any]) -> None:
        """Name the machine and the card, unless the fault is no single rank's."""
        session, ruling = self._session, self._bench.facts.ruling
        cards = session.environment.get("devices") or []
        if ruling is not None and ruling.kind != OWN:
            return
        if session.rank is not None:
            found.update(rank=session.rank["rank"], host=platform.node())
            found["device"] = found["device"] or (cards[0]["device"] if len(cards) == 1 else None)
        found["device_uuid"] = next((card["uuid"] for card in cards if card["device"] == found["device"]), None)

    def _listen(self, hearing: Hearing) -> None:
        session, healer = self._session, self._session.healer

        def adopt(found: dict[str, Any], activity: str | None, remedy: dict[str, str] | None) -> None:
            if healer is not None and remedy is not None:
                self._treatment = healer.adopt(Remedy.from_json(remedy), found)
            else:
                session.publish(found, activity, is_hearsay=True)

        if healer is None:
            adopt(finding.to_json(self._bench.facts), f"waiting for rank {hearing.ruling.speaker}", None)
        hearing.experiment_together(self._give_up)
        trouble = hearing.listen(adopt)
        if trouble is not None:
            session.note("partial", trouble)
            session.publish(session.finding or finding.to_json(self._bench.facts), "listening", is_hearsay=True)

    def _heal(self) -> bool:
        session, healer, patient, treatment = self._session, self._session.healer, self._patient, self._treatment
        if healer is None or treatment is None:
            return False
        self._treatment, trouble = None, None
        self._bench.lab.deadline = float("inf")  # the budget is for experiments
        try:
            if patient is None:
                raise NotRun("it showed only after the step could be redone")
            patient.prepare(treatment.remedy, self._bench.lab)
        except NotRun as reason:
            trouble = f"the remedy failed: {reason}"
        if self._hearing is not None and not self._hearing.all_agree(trouble is None):
            trouble = trouble or "the remedy failed on another rank"
        if trouble is not None or patient is None:
            healer.refusal = trouble
            self._stand_as_finding()
            return False
        facts = self._bench.facts
        session.healed(patient.commit())
        healer.record(treatment, facts.sighting.step, facts.samples)
        if self._hearing is not None:
            self._hearing.close()
        session.save()
        return True

    def _stand_as_finding(self) -> None:
        is_listener = self._hearing is not None and not self._hearing.speaks
        if is_listener:
            self._session.publish(self._session.finding or finding.to_json(self._bench.facts), None, is_hearsay=True)
            return
        if self._hearing is None:
            self._investigate()
        self._publish(None)

    def _give_up(self) -> None:
        self._session.note("partial", "A test that needs every rank did not return, so this report is partial.")
        self._session.save()

    def _save_capsule(self) -> None:
        session, bench = self._session, self._bench
        if not session.settings.budget_seconds:
            return
        bench.announce("saving the capsule")
        manifest = finding.capsule_manifest(bench.facts)
        folder = os.path.join(session.settings.run_folder, f"capsule-{os.getpid()}")
        folder += f"-{bench.facts.sighting.step}" * os.path.exists(folder)
        try:
            self._capsule = bench.lab.save_capsule(
                folder, bench.facts.guilty_op(manifest["finding"]["cause"]), manifest
            )
        except (NotRun, OSError) as reason:
            self._capsule = {"path": None, "script": None, "left_out": {"all": str(reason)}}
