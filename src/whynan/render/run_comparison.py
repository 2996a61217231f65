"""The result of `whynan compare`."""

from rich.console import Group, RenderableType
from rich.text import Text

from whynan.base.schema import Json
from whynan.render.capsule_replay import differences
from whynan.render.console import count, plain
from whynan.render.tables import indented, table

NEXT = "To find the op, use `whynan run --audit` where it goes wrong."
_MOST_STEPS_LISTED = 40


def comparison(result: Json) -> RenderableType:
    parts: list[RenderableType] = [plain(headline(result), "bold")]
    if not result["same_random_numbers"]:
        parts.append(plain("The runs drew different random numbers, so only a large and lasting gap counts."))
    for run in result["runs"]:
        parts += [Text(), plain(run["name"], "bold"), indented(table(rows_of(run)))]
    parts += differences(result["differences"], "What differs")
    if result["parted_at"] is not None or not all(run["finite"] for run in result["runs"]):
        parts += [Text(), plain(NEXT)]
    return Group(*parts)


def headline(result: Json) -> str:
    if result["parted_at"] is None:
        return f"The losses agree over {count(result['steps_compared'], 'step')}, as far as can be expected."
    places = zip(result["losses_there"], result["runs"], strict=True)
    losses = " and ".join(f"{float(loss):.5g} on {run['name']}" for loss, run in places)
    return f"The losses separate at step {result['parted_at']}: {losses}."


def rows_of(run: Json) -> list[tuple[Text, ...]]:
    listed = ", ".join(map(str, run["bad_steps"][:_MOST_STEPS_LISTED])) + ", ..." * (
        run["bad_step_count"] > _MOST_STEPS_LISTED
    )
    trend = "never finite"
    if run["first_loss"] is not None:
        trend = f"{'fell' if run['fell'] else 'did not fall'}: {run['first_loss']:.4g} -> {run['last_loss']:.4g}"
    return [
        (Text("steps", "dim"), plain(f"{run['steps']:,}" + ", then it was stopped or failed" * run["cut_short"])),
        (Text("finite", "dim"), Text("yes", "green") if run["finite"] else Text("no", "red")),
        (Text("bad steps", "dim"), plain(f"{run['bad_step_count']:,}: {listed}" if listed else "none")),
        (Text("loss", "dim"), plain(trend)),
    ]
