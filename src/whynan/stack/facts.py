"""From what was read to the flat facts that rules are written about."""

import re
from collections.abc import Iterator

from whynan.stack.model import Gpu, Stack, Trust
from whynan.stack.rulebook import Facts, holds, load, search

_BRING_THEIR_OWN_CUDA = ("torch", "megengine", "jax")
_ARCH = re.compile(r"(?<!arch=)\b(sm|compute)_(\d{1,2})(\d)([af]?)\b")


def environments(stack: Stack) -> Iterator[tuple[Facts, set[str]]]:
    """The software of each environment described, and which of its facts are only assumed to be in use."""
    for number in range(max(map(len, stack.values.values()), default=1)):
        facts = {fact: values[min(number, len(values) - 1)] for fact, values in stack.values.items()}
        assumed = {fact for fact, trust in stack.trust.items() if trust is Trust.MENTIONED}
        if "cuda" in facts:
            facts["cuda_seen"] = "yes"
        _assume_system_libraries(facts, assumed)
        _describe_builds(facts)
        if stack.gpus:
            facts["gpu_count"] = str(sum(gpu.trust > Trust.MENTIONED for gpu in stack.gpus))
        for table in load("tables.toml")["lookup"].values():
            for row in table:
                if holds(row["when"], facts):
                    added = {name: value.format_map(facts) for name, value in row.items() if name != "when"}
                    facts = added | facts
        for name in ("tested_cuda", "tested_cudnn"):
            if name in facts:
                facts[f"{name}_major"] = facts[name].partition(".")[0]
        yield facts | {"text": stack.text}, assumed


def _assume_system_libraries(facts: Facts, assumed: set[str]) -> None:
    stand_ins = [("cuda", "conda_cuda")] if "cpu_build" not in facts else []
    if not any(framework in facts for framework in _BRING_THEIR_OWN_CUDA):
        stand_ins += [("cuda", "toolkit"), ("cudnn", "system_cudnn")]
    for fact, stand_in in stand_ins:
        if fact not in facts and stand_in in facts:
            facts[fact] = facts[stand_in]
            assumed.add(fact)


def _describe_builds(facts: Facts) -> None:
    torch = facts.get("torch", "").lower()
    traits = {
        "nightly": re.search(r"dev|\da0", torch),
        "vendor_build": re.search(r"nv|\da0", torch + facts.get("tensorflow", "").lower()),
        "may_use_cuda": not {"cpu_build", "rocm", "macos"} & facts.keys(),
    }
    facts.update({trait: "yes" for trait, present in traits.items() if present})


def about_gpu(gpu: Gpu, software: Facts) -> Facts:
    facts = {sign: str(value) for sign, value in gpu.signs.items() if value}
    facts["gpu"] = gpu.name or "The GPU"
    facts["card"] = f"GPU {gpu.place}" + (f" ({gpu.name})" if gpu.name else "") if gpu.place else facts["gpu"]
    # ROCm reports a capability too, on a scale of its own.
    capability = None if "rocm" in software else capability_of(gpu)
    if capability:
        facts |= {"capability": capability, "sm": "sm_" + capability.replace(".", "")}
        facts |= load("tables.toml")["capabilities"].get(capability, {})
        arches = list(_ARCH.finditer(software.get("arches", "").lower()))
        if arches and "family" in facts:
            facts["arch_list"] = " ".join(dict.fromkeys(arch[0] for arch in arches))
            facts["code"] = _code_for(capability, arches)
    return facts


def capability_of(gpu: Gpu) -> str | None:
    models = load("tables.toml")["models"]
    return gpu.capability or next((capability for capability, name in models if search(name, gpu.name or "")), None)


def _code_for(capability: str, arches: list[re.Match[str]]) -> str:
    major, minor = map(int, capability.split("."))
    best = "none"
    for arch in arches:
        built, suffix = (int(arch[2]), int(arch[3])), arch[4]
        fits = built == (major, minor) or (suffix != "a" and built[0] == major and built[1] < minor)
        if arch[1] == "sm" and fits:
            return "machine"
        if arch[1] == "compute" and (fits or (not suffix and built < (major, minor))):
            best = "ptx"
    return best
