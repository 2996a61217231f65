from pathlib import Path

import pytest
from harness import environment_python

import whynan


@pytest.mark.old
def test_core_loads_on_python_38(job):
    probe = Path(whynan.__file__).parent / "probe"
    modules = [".".join(path.relative_to(probe).with_suffix("").parts) for path in probe.glob("core/**/[!_]*.py")]
    code = f"for name in {modules}: __import__('_whynan_probe.' + name)"
    ran = job.whynan("run", "--", environment_python("3.8"), "-c", code)
    assert (ran.status, len(modules) > 50) == (0, True), ran.stderr
