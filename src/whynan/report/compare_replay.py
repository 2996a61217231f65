"""What a capsule's replay on this machine adds to the verdict that it was saved with."""

from whynan.base.schema import Json
from whynan.report import compare_stacks

FORMAT = 1
# These do not choose a device's kernels.
_BESIDE_THE_STACK = ("python",)


def second_opinion(manifest: Json, here: Json) -> Json:
    differences = compare_stacks.differences(manifest["environment"], here["environment"])
    reproduced = _fails(here)
    cause, confidence, summary = _sharpen(manifest, here, reproduced, differences)
    return {
        "format": FORMAT,
        "reproduced": reproduced,
        "cause": cause,
        "confidence": confidence,
        "summary": summary,
        "recorded": {**manifest["recorded"], "finding": manifest["finding"]},
        "here": here,
        "differences": differences,
    }


def _fails(here: Json) -> bool | None:
    """The guilty op decides where there is one: the step may hold weights that it had already ruined."""
    op, step = here["op"] or {}, (here["step"] or {}).get("device", {})
    if "broken" in op:
        return bool(op["broken"])
    return not step["sound"] if "sound" in step else None


def _fails_on_cpu(here: Json) -> bool:
    op, step = here["op"] or {}, here["step"] or {}
    if "broken" in op:
        return op["cpu_sound"] is False
    return step.get("cpu", step.get("device", {})).get("sound") is False


def _sharpen(manifest: Json, here: Json, reproduced: bool | None, differences: list[Json]) -> tuple[str, str, str]:
    cause, confidence = manifest["finding"]["cause"], manifest["finding"]["confidence"]
    blames_device = cause in ("backend", "hardware")
    if reproduced is None:
        return cause, confidence, "Nothing in the capsule could be run here, so the recorded verdict stands untested."
    then, now = compare_stacks.cards_of(manifest["environment"]), compare_stacks.cards_of(here["environment"])
    same_card = bool(then and now and then[0]["identity"] == now[0]["identity"])
    changed = ", ".join(each["name"] for each in differences if each["name"] not in _BESIDE_THE_STACK)
    if reproduced and _fails_on_cpu(here):
        if blames_device and then:
            return "unknown", "possible", "It fails on this CPU too, which speaks against blaming the device."
        return cause, confidence, "It fails on this machine's CPU too, so the machine is not to blame."
    if reproduced:
        return _of_failure(cause, confidence, here["op"] or {}, on_another_card=bool(then and now) and not same_card)
    if not then:
        return cause, confidence, f"It is fine here. What differs: {changed or 'nothing that was recorded'}."
    if not now:
        summary = "It is fine on this CPU. Replay it on another card to tell the recorded card from its software."
        return (cause, confidence, summary) if blames_device else ("unknown", "possible", summary)
    if same_card and not changed:
        return cause, confidence, "It is fine on the same card and software that failed, so the fault comes and goes."
    if same_card:
        return (
            "backend",
            "possible" if cause == "hardware" else "likely",
            f"The same card is fine with another {changed}.",
        )
    if not changed:
        return (
            "hardware",
            "likely",
            "It is fine on another card of the same model, with the same software, which points to the card.",
        )
    return cause, confidence, f"It is fine on this card. That leaves the other card, or what differs: {changed}."


def _of_failure(cause: str, confidence: str, op: Json, on_another_card: bool) -> tuple[str, str, str]:
    if on_another_card:
        always = op.get("broken") == op.get("runs") and op.get("cpu_sound")
        return "backend", "proven" if always else "likely", "It fails on another card too, so the software is at fault."
    if op.get("compiled"):
        return cause, confidence, "The compiled op fails here too, and is fine uncompiled."
    return cause, confidence, "It fails on the same card again. Another card would tell the card from its software."
