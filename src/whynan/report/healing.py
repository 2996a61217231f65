"""What healing did in a run, the check that ends it, and the remedies file."""

import json
import math
from pathlib import Path
from statistics import fmean

from whynan.base.errors import UsageError
from whynan.base.schema import Json, Saved
from whynan.probe.core.base.formats import Evidence, Finding
from whynan.probe.core.heal import remedy

_MOST_FILE_BYTES = 256 << 20


def merge(processes: list[Evidence], main: Saved) -> Json | None:
    """Ranks that heal together each list the action. The one that diagnosed it knows the samples."""
    accounts = [process["heal"] for process in processes if process.get("heal")]
    if not accounts:
        return None
    actions: dict[tuple[str, int], Json] = {}
    for action in (action for account in accounts for action in account["actions"]):
        key = action["summary"], action["step"]
        known = actions.get(key, {"samples": []})
        actions[key] = {**action, "samples": known["samples"] + action["samples"]}
    remedies = [each for account in accounts for each in account["remedies"]]
    rollbacks = [action for action in actions.values() if action["action"] == remedy.ROLLBACK]
    skips = [action for action in actions.values() if action["action"] == remedy.SKIP]
    return {
        "steps_skipped": sum(action["count"] for action in skips),
        "steps_redone": sum(action["count"] for action in actions.values() if action not in skips + rollbacks),
        "rollbacks": sum(action["count"] for action in rollbacks),
        "updates_lost": sum(action["updates_lost"] for action in rollbacks),
        "actions": list(actions.values()),
        "remedies": [each for at, each in enumerate(remedies) if each not in remedies[:at]],
        "remedies_file": None,
        "refusal": next(filter(None, (account["refusal"] for account in accounts)), None),
        "check": _check(main, skips + rollbacks),
    }


def first_finding(processes: list[Evidence]) -> Finding | None:
    findings = (process["heal"]["first_finding"] for process in processes if process.get("heal"))
    return min(filter(None, findings), key=lambda finding: finding["step"], default=None)


def trend(losses: list[float]) -> tuple[float | None, float | None]:
    """The mean of the first and of the last quarter of the finite losses."""
    finite = list(filter(math.isfinite, losses))
    quarter = max(1, len(finite) // 4)
    return (fmean(finite[:quarter]), fmean(finite[-quarter:])) if finite else (None, None)


def _check(process: Saved, skips: list[Json]) -> Json:
    history, skipped = process["history"], {step for action in skips for step in action["steps"]}
    pairs = zip(history["step"], history["loss"], strict=True)
    losses = [float(loss) for step, loss in pairs if loss is not None and step not in skipped]
    norms = [float(norm) for norm in history["weight_norm"] if norm is not None]
    first, last = trend(losses)
    return {
        "loss_finite": all(map(math.isfinite, losses[-1:])),
        "weights_finite": all(map(math.isfinite, norms[-1:])) and not (process["finding"] or {}).get("weights_hit"),
        "first_loss": first,
        "last_loss": last,
        "loss_fell": first is not None and last is not None and last < first,
    }


def read_remedies(path: Path) -> list[Json]:
    try:
        if path.stat().st_size > _MOST_FILE_BYTES:
            raise UsageError(f"{path} is larger than {_MOST_FILE_BYTES >> 20} MB, so it is not a remedies file.")
        content = json.loads(path.read_bytes())
        if not isinstance(content, dict) or not isinstance(content.get("remedies"), list):
            raise ValueError('it has no list of "remedies"')
        if content.get("format") != remedy.FORMAT:
            raise ValueError(f"its format is not {remedy.FORMAT}; a newer whynan may have written it")
        return [remedy.Remedy.from_json(each).to_json() for each in content["remedies"]]
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not a valid remedies file: {error}.") from None
