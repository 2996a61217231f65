"""The import rules of docs/architecture.md, and the oldest Python that the probe promises."""

import ast
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest
from harness import environment_python

import whynan

ROOT = Path(whynan.__file__).parent
FRAMEWORKS = {"torch", "tensorflow", "keras", "jax", "megengine"}
# Scripts that run in the user's interpreter, outside the probe.
GUEST_SCRIPTS = {"demo"}


def imports_of(path):
    package = ".".join(path.relative_to(ROOT.parent).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"), feature_version=(3, 10))):
        if isinstance(node, ast.Import):
            yield from ((alias.name, False) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from ((f"{module}.{alias.name}", node.level > 0) for alias in node.names)


def is_allowed(parts, name, relative):
    top = name.partition(".")[0]
    if parts[0] in GUEST_SCRIPTS:
        return top != "whynan"
    if parts[0] != "probe":
        enters_adapter = name.startswith("whynan.probe.") and not name.startswith(
            ("whynan.probe.core", "whynan.probe.startup")
        )
        return top not in FRAMEWORKS and not enters_adapter
    if relative:
        return name.startswith(("whynan.probe.core.", f"whynan.probe.{parts[1]}.", "whynan.probe.startup."))
    framework = parts[1].rstrip("1")
    has_numpy = framework in FRAMEWORKS or parts[2:3] in (("oplist",), ("process.py",))
    return top in sys.stdlib_module_names or top == framework or (has_numpy and top == "numpy")


def test_import_rules():
    broken = [
        (str(path), name)
        for path in ROOT.rglob("*.py")
        for name, relative in imports_of(path)
        if not is_allowed(path.relative_to(ROOT).parts, name, relative)
    ]
    assert broken == []


def test_probe_is_written_in_python_38():
    trees = [ast.parse(path.read_bytes(), feature_version=(3, 8)) for path in (ROOT / "probe").rglob("*.py")]
    assert len(trees) > 10


@pytest.mark.old
def test_core_loads_on_python_38(job):
    modules = [path.stem for path in (ROOT / "probe" / "core").glob("*.py")]
    code = f"for name in {modules}: __import__('_whynan_probe.core.' + name)"
    ran = job.whynan("run", "--", environment_python("3.8"), "-c", code)
    assert ran.status == 0, ran.stderr


def test_host_loads_no_framework():
    code = "import sys, whynan.cli, whynan.launch.watched; print(*sys.modules)"
    assert not FRAMEWORKS & set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
