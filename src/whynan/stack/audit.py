"""Audits of pasted text, of this machine and of a watched run."""

import re
from collections import Counter
from dataclasses import replace

from whynan.base.schema import Json
from whynan.stack import cluster, machine, pasted
from whynan.stack.facts import capability_of
from whynan.stack.judge import SEVERITIES, problems_of
from whynan.stack.model import Gpu, Stack, Trust
from whynan.stack.rulebook import rules

_LABELS = {
    "driver": "driver",
    "ceiling": "driver's CUDA ceiling",
    "cuda": "CUDA",
    "conda_cuda": "conda's CUDA",
    "toolkit": "CUDA toolkit",
    "cudnn": "cuDNN",
    "system_cudnn": "system's cuDNN",
    "rocm": "ROCm",
    "macos": "macOS",
    **{name: name for name in (*machine.FRAMEWORKS, "flash_attn", "cudnn_frontend", "darknet")},
}


def audit_text(text: str) -> list[Json]:
    return cluster.problems_on(cluster.machines_in(text))


def audit_run(environment: Json | None) -> list[Json]:
    stack, _ = machine.read_hardware()
    software, devices = (environment or {}).get("software") or {}, (environment or {}).get("devices") or []
    for fact in (*machine.FRAMEWORKS, "cuda", "cudnn", "driver"):
        stack.note(fact, software.get(fact))
    stack.note("rocm", software.get("hip"))
    names = [device["name"] for device in devices if device["device"].startswith("cuda")]
    stack.note("cuda_works", bool(names) and "yes")
    if not names and "torch" in software:
        # The run did not use CUDA, so no card and no CUDA kernel bears on it.
        stack.note("cpu_build", "yes")
        stack.gpus, stack.text = [], ""
        stack.values.pop("driver", None)
    elif names:
        stack.gpus = [gpu for gpu in stack.gpus if gpu.name in names] or [Gpu(name) for name in names]
    return problems_of(stack)


def bearing_on(problems: list[Json], cause: str, op: str | None) -> list[Json]:
    return [problem for problem in problems if _bears(problem, cause, op)]


def _bears(problem: Json, cause: str, op: str | None) -> bool:
    rule = rules()[problem["rule"]]
    if rule.ops and op:
        return bool(re.search(rule.ops, op, re.IGNORECASE)) and cause in (*rule.causes, "unknown")
    if problem["severity"] == "hint":
        return cause in rule.causes and not rule.ops
    return cause in rule.causes or (cause == "unknown" and bool(rule.causes))


def report_on_text(text: str) -> Json:
    machines = cluster.machines_in(text)
    stack = cluster.together(machines)
    gaps = []
    if not stack.gpus:
        gaps.append("The card: the text names none. Add the output of `nvidia-smi -q`.")
    elif not any("ecc_uncorrected" in gpu.signs for gpu in stack.gpus):
        gaps.append("The card's health: the text has no ECC counts. `whynan burn` tests a card.")
    if not {"driver", "ceiling", "rocm", "macos"} & stack.values.keys():
        gaps.append("The driver: the text gives no version.")
    if not {"cuda", "conda_cuda", "cpu_build", "rocm", "macos"} & stack.values.keys():
        gaps.append("The CUDA that the training loads: add collect_env, `pip list` or the program's start-up lines.")
    return _report(_found(stack), cluster.problems_on(machines), gaps + _unknown_cards(stack))


def report_on_machine(python: str) -> Json:
    hardware, gaps = machine.read_hardware()
    interpreter = machine.list_packages(python)
    installed = pasted.read("\n".join(interpreter["packages"]))
    found = {"python": f"{interpreter['python']} ({python})"}
    stacks = []
    for framework in interpreter["frameworks"]:
        loaded, failure = machine.ask_interpreter(python, framework)
        if failure:
            gaps.append(f"What {framework} loads: it {failure}.")
        stacks.append(_with_framework(hardware, installed, framework, loaded))
    if not stacks:
        gaps.append(f"Frameworks: {python} has none that whynan knows. Name another interpreter with --python.")
        stacks.append(_copy(hardware))
    toolkit = pasted.read(machine.output_of(["nvcc", "--version"]) or "").values.get("toolkit", [None])[0]
    problems: dict[str, Json] = {}
    for stack in stacks:
        stack.note("toolkit", toolkit)
        for label, value in _found(stack).items():
            found[label] = value if found.get(label, value) == value else f"{found[label]}; {value}"
        problems |= {problem["summary"]: problem for problem in problems_of(stack)}
    worst_first = sorted(problems.values(), key=lambda problem: SEVERITIES.index(problem["severity"]))
    return _report(found, worst_first, gaps + _unknown_cards(hardware))


def _with_framework(hardware: Stack, installed: Stack, framework: str, loaded: Json) -> Stack:
    """Frameworks in one environment can each load another CUDA, so each is judged alone."""
    stack = _copy(hardware)
    stack.gpus = stack.gpus or [
        Gpu(name, capability, str(index)) for index, (name, capability) in enumerate(loaded.pop("gpus", []))
    ]
    for fact, value in loaded.items():
        stack.note(fact, value)
    wanted = [framework, "flash_attn", "cudnn_frontend", *(["cuda", "cudnn"] if framework not in loaded else [])]
    for fact in wanted:
        for value in installed.values.get(fact, []):
            stack.note(fact, value, Trust.INSTALLED)
    if not stack.gpus and "driver" not in stack.values:
        stack.note("cpu_build", "yes")
    return stack


def _copy(stack: Stack) -> Stack:
    return replace(stack, values={fact: [*values] for fact, values in stack.values.items()}, trust={**stack.trust})


def _report(found: dict[str, str], problems: list[Json], gaps: list[str]) -> Json:
    return {"format": 1, "problems": problems, "found": found, "not_checked": gaps}


def _found(stack: Stack) -> dict[str, str]:
    models = Counter(map(_describe, stack.gpus))
    cards = [model if count == 1 else f"{count} x {model}" for model, count in models.items()]
    versions = {label: ", ".join(stack.values[fact]) for fact, label in _LABELS.items() if fact in stack.values}
    return ({"GPU": "; ".join(cards)} if cards else {}) | versions


def _describe(gpu: Gpu) -> str:
    capability = capability_of(gpu)
    return (gpu.name or "unnamed") + (f" (compute capability {capability})" if capability else "")


def _unknown_cards(stack: Stack) -> list[str]:
    names = dict.fromkeys(gpu.name for gpu in stack.gpus if gpu.name and not capability_of(gpu))
    return [f"Whether CUDA fits {name}: that name gives no compute capability." for name in names]
