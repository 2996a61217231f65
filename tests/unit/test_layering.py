"""The import rules of docs/architecture.md, and the oldest Python that the probe promises."""

import ast
import functools
import graphlib
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import whynan

ROOT = Path(whynan.__file__).parent
FRAMEWORKS = {"torch", "tensorflow", "keras", "jax", "megengine"}
# In each list, an entry may import only those before it. Names on one entry may import each other.
HOST = [
    "base",
    "launch",
    "stack logs dataset burn",
    "report",
    "render",
    "run",
    "commands cli notebook __main__ __init__",
]
STAGES = ["base", "trace", "data", "patches", "record", "detect", "replay", "capsule", "diagnose", "distributed"]
STAGES += ["heal", "stop", "burn"]
CORE = [*STAGES, "rewind", "incident", "session", "triage", "spot_checks", "adapter"]
ADAPTER = [*STAGES, "monitor", "hooks engine_hooks cpu_only", "adapter"]
PROBE = ["paths import_hooks", "core", "oplist", "torch torch1 tensorflow jax megengine", "adapters", "startup jobs"]
PROBE += ["boot __init__"]


def name_of(path):
    return ".".join(path.relative_to(ROOT.parent).with_suffix("").parts)


@functools.cache
def imports():
    """By module, all that it imports, lazily or for type hints too."""
    modules = {name_of(path): path for path in ROOT.rglob("*.py")}
    found = {module: set() for module in modules}
    for module, path in modules.items():
        oldest = (3, 8) if ".probe." in module else (3, 10)
        for node in ast.walk(ast.parse(path.read_bytes(), feature_version=oldest)):
            if isinstance(node, ast.Import):
                found[module].update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert node.level or not (".probe." in module and node.module.startswith("whynan")), module
                base = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
                found[module].update(f"{base}.{a.name}" if f"{base}.{a.name}" in modules else base for a in node.names)
    return found


def rank(order, name):
    return next(at for at, names in enumerate(order) if name in names.split())


def is_allowed(module, imported):
    mine, other = module.split(".")[1:], imported.split(".")
    if other[0] != "whynan":
        if mine[0] != "probe":
            return other[0] not in FRAMEWORKS or mine[0] == "demo"
        has_numpy = mine[1] != "core" or mine[-1] == "process"
        return other[0] in (*sys.stdlib_module_names, mine[1].rstrip("1")) or (other[0] == "numpy" and has_numpy)
    other = other[1:]
    if mine[0] != "probe":
        if not other or other[0] == "probe":
            return other[1:2] in ([], ["core"], ["startup"], ["paths"]) and mine[0] != "demo"
        return rank(HOST, other[0]) <= rank(HOST, mine[0])
    if mine[1] != other[1]:
        return rank(PROBE, other[1]) < rank(PROBE, mine[1])
    order = CORE if mine[1] == "core" else ADAPTER
    return rank(order, other[2]) <= rank(order, mine[2])


def test_no_import_goes_upward():
    assert [
        (module, each) for module, names in imports().items() for each in names if not is_allowed(module, each)
    ] == []


def test_no_import_goes_in_a_circle():
    assert len(list(graphlib.TopologicalSorter(imports()).static_order())) > 300


def test_no_folder_is_too_large_to_take_in():
    sizes = {str(folder): len(list(folder.glob("[!_]*.py"))) for folder in ROOT.rglob("*") if folder.is_dir()}
    assert {folder: size for folder, size in sizes.items() if size > 21} == {}


def test_packages_of_the_probe_hold_a_docstring_alone():
    """`startup` loads in every Python process, and must bring nothing with it."""
    bodies = [ast.parse(path.read_bytes()).body for path in (ROOT / "probe").rglob("__init__.py")]
    assert {len(body) for body in bodies} == {1}


def test_host_loads_no_framework():
    code = "import sys, whynan.cli, whynan.run.watch; print(*sys.modules)"
    assert not FRAMEWORKS & set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
