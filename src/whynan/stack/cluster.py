"""A text in which several machines answer, as under srun or pdsh. Each is judged with its own cards and versions."""

from whynan.base.schema import Json
from whynan.stack import pasted
from whynan.stack.judge import SEVERITIES, problems_of, xids_in
from whynan.stack.model import Stack, Trust

# With more labels than this, they number the steps of a log.
_MOST_WRITERS = 4096
_MOST_NAMED = 8


def machines_in(text: str) -> dict[str, Stack]:
    """By the label on their lines. What has no label, or tells of no hardware, is under ""."""
    texts = pasted.texts_by_writer(text)
    stacks = {name: pasted.read(own) for name, own in texts.items() if name} if len(texts) <= _MOST_WRITERS else {}
    machines = {name: stack for name, stack in stacks.items() if _tells_of_hardware(stack)}
    if len(machines) < 2:
        return {"": pasted.read("\n".join(texts.values()))}
    common = pasted.read("\n".join(own for name, own in texts.items() if name not in machines))
    for stack in machines.values():
        stack.gpus = stack.gpus or common.gpus
        for fact, values in common.values.items():
            if stack.trust.get(fact, 0) <= Trust.MENTIONED:
                for value in values:
                    stack.note(fact, value, common.trust[fact])
    return machines | {"": common if _tells_of_hardware(common) else Stack(text=common.text)}


def _tells_of_hardware(stack: Stack) -> bool:
    has_card = any(gpu.trust > Trust.MENTIONED for gpu in stack.gpus)
    return has_card or stack.trust.get("driver", 0) > Trust.MENTIONED or bool(xids_in(stack.text))


def problems_on(machines: dict[str, Stack]) -> list[Json]:
    """Worst first. A problem that several machines share is told once."""
    problems: dict[str, Json] = {}
    places: dict[str, list[str]] = {}
    for name, stack in machines.items():
        for problem in problems_of(stack):
            problems.setdefault(problem["summary"], problem)
            if name:
                places.setdefault(problem["summary"], []).append(f"task {name}" if name.isdecimal() else name)
    for summary, names in places.items():
        more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
        problems[summary]["summary"] += f" Seen on {', '.join(names[:_MOST_NAMED])}{more}."
    return sorted(problems.values(), key=lambda problem: SEVERITIES.index(problem["severity"]))


def together(machines: dict[str, Stack]) -> Stack:
    """All their cards and versions, to be listed."""
    # Machines that list no card share those of the common text.
    whole = Stack(gpus=list({id(gpu): gpu for stack in machines.values() for gpu in stack.gpus}.values()))
    for stack in machines.values():
        for fact, values in stack.values.items():
            for value in values:
                whole.note(fact, value, stack.trust[fact])
    return whole
