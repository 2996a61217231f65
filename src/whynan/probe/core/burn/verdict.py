"""What the tallies of a burn test show. A pure function, the same for every engine."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from .schedule import CONFIRMING_RUNS

# Bad cells corrupt a few words. A wrong kernel that writes or reads them corrupts many.
_SHARE_OF_BAD_CELLS = 0.01
_CARD_FIXES = (
    "Return the card to stock core and memory clocks, undo any undervolting, and test again.",
    "Cap its power and test again (NVIDIA: `nvidia-smi -q -d POWER` shows the range, `sudo nvidia-smi -pl WATTS`"
    " sets it). If that helps, look at the power supply, its cables and the cooling too.",
    "Move it to another slot, without a riser, or to another machine. If the fault follows the card, send this"
    " report to its vendor.",
)
_STACK_FIXES = (
    "Run `whynan env`, which checks the driver and the libraries against this card.",
    "Test again with another version of the framework or the driver, and with the other --engine.",
    "If one dtype alone is wrong, train in another until then.",
)
_LINK_FIXES = (
    "Turn IOMMU and PCIe ACS off in the BIOS and test again: both are known to corrupt copies between cards.",
    "Update the driver. For training over NCCL, NCCL_P2P_DISABLE=1 avoids direct copies.",
    "Reseat the card, or try another slot, without a riser.",
)
_FIXES = {
    "hardware": _CARD_FIXES,
    "backend": _STACK_FIXES,
    "distributed": _LINK_FIXES,
    "unknown": (*_STACK_FIXES[:2], *_CARD_FIXES),
}
_NOT_PROVEN = (
    "A fault that is rarer than this test was long, or that needs more heat, can still be there.",
    "Other ops, shapes and layouts use other kernels. `whynan run` tests those of your own training.",
    "Memory that the driver or other programs hold was not tested.",
)


@dataclass(frozen=True)
class _Sign:
    """Of several signs, that of the lowest rank decides: a flaky card or a bad link corrupts other checks too."""

    rank: int
    cause: str
    confidence: str
    summary: str


def label_of(check: dict[str, Any]) -> str:
    name = " ".join(filter(None, (check["dtype"], check["name"])))
    return f"{name} {'from' if len(check['devices']) > 1 else 'on'} {' to '.join(check['devices'])}"


def outcome_of(check: dict[str, Any]) -> str:
    if not check["wrong"]:
        return "error" if check["error"] else "sound" if check["runs"] else "not_run"
    if check["wrong"] < check["runs"]:
        return "sometimes_wrong"
    return "always_wrong" if check["runs"] >= CONFIRMING_RUNS else "wrong"


def judge(state: dict[str, Any], cut_short: str | None, crashed: bool, card_faults: list[str]) -> dict[str, Any]:
    """`cut_short` says why the test ended early. `card_faults` are what the driver counted against a card meanwhile."""
    checks = [{**check, "outcome": outcome_of(check)} for check in state["checks"]]
    models = {device["device"]: device["name"] for device in state["environment"]["devices"]}
    only_cpu = all(device["is_cpu"] for device in state["environment"]["devices"])
    signs = [_sign_of(check, checks, models) for check in checks if check["outcome"] not in ("sound", "not_run")]
    if card_faults:
        confidence = "proven" if any(check["outcome"] == "sometimes_wrong" for check in checks) else "likely"
        signs.append(_Sign(0, "hardware", confidence, f"The driver counted new faults: {'; '.join(card_faults)}."))
    if crashed:
        signs.append(_Sign(7, "unknown", "possible", f"{cut_short} A driver, a library or the card can do that."))
    if signs:
        sign = min(signs, key=lambda each: each.rank)
        verdict = {"status": "failed", "cause": sign.cause, "confidence": sign.confidence, "summary": sign.summary}
        fixes = _FIXES[sign.cause]
        if sign.cause == "hardware" and only_cpu:
            fixes = ("Return the processor and the RAM to stock clocks, and run a memory test at boot.",)
        return {**verdict, "try_first": list(fixes), "not_proven": [], "checks": checks}
    status, summary = _without_fault(checks, cut_short)
    if only_cpu:
        summary += " Only the CPU was tested, and no GPU. If you expected one, `whynan env` looks at its driver."
    not_proven = list(_NOT_PROVEN)
    if len(models) > 1:
        not_proven.append("The devices were loaded in turn, so the power supply never had to feed them all at once.")
    blameless = {"status": status, "cause": None, "confidence": None, "summary": summary}
    return {**blameless, "try_first": [], "not_proven": not_proven, "checks": checks}


def _without_fault(checks: list[dict[str, Any]], cut_short: str | None) -> tuple[str, str]:
    runs = sum(check["runs"] for check in checks)
    right = f"All {runs:,} results were right." if runs else "Nothing was tested."
    missing = [check for check in checks if not check["runs"] and not check["optional"]]
    if cut_short:
        return "incomplete", f"{cut_short} {right}"
    if missing:
        return "incomplete", f"{label_of(missing[0])} could not run ({missing[0]['not_run']}). {right}"
    return "passed", right


def _sign_of(check: dict[str, Any], checks: list[dict[str, Any]], models: dict[str, str]) -> _Sign:
    label, outcome = label_of(check), check["outcome"]
    if outcome == "error":
        summary = f"{label} worked, and then raised {check['error']}. A driver, a library or the card can do that."
        return _Sign(7, "unknown", "possible", summary)
    seen = f"{label} was wrong in {check['wrong']:,} of {check['runs']:,} runs on the same inputs"
    if outcome == "wrong":
        return _Sign(6, "unknown", "possible", f"{seen}: too few to tell always from sometimes.")
    if outcome == "sometimes_wrong":
        part = "the link, or the memory at either end" if check["kind"] == "link" else "the device"
        summary = f"Sometimes wrong: {seen}. That points to {part}, though a race in a kernel looks the same."
        return _Sign(1 if check["kind"] == "link" else 2, "hardware", "likely", summary)
    if check["kind"] == "link":
        return _Sign(3, "distributed", "likely", f"Always wrong: {seen}. That points to the link or its settings.")
    first = check["first_wrong"]
    if check["kind"] == "memory" and first["count"] < _SHARE_OF_BAD_CELLS * first["total"]:
        return _Sign(4, "hardware", "likely", f"{seen}, in a few words only. That points to bad memory cells.")
    twin = _sound_twin(check, checks, models)
    if twin:
        summary = f"Always wrong: {seen}, and right on {twin}, the same model and software. That points to the card."
        return _Sign(4, "hardware", "likely", summary)
    if check["wrong_alike"]:
        summary = f"Always wrong: {seen}, in the same way. That points to the driver or a library, not the card."
        return _Sign(5, "backend", "likely", summary)
    summary = f"Always wrong: {seen}, but in changing places. A broken kernel or a badly failing card can do that."
    return _Sign(6, "unknown", "possible", summary)


def _sound_twin(check: dict[str, Any], checks: list[dict[str, Any]], models: dict[str, str]) -> str | None:
    def work_of(each: dict[str, Any]) -> tuple[Any, ...]:
        return each["name"], each["dtype"], each["size"], models.get(each["devices"][0])

    twins = (other for other in checks if other["outcome"] == "sound" and work_of(other) == work_of(check))
    return next((twin["devices"][0] for twin in twins), None)
