import contextlib
import functools
import signal
import subprocess
import sys
import tempfile

import pytest
from harness import ENVIRONMENT, SUPPORT, Job
from tf_job import tf_job  # noqa: F401

# A shell starts background jobs with Ctrl-C ignored, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def warm_python():
    with contextlib.ExitStack() as cleanup:

        @functools.cache
        def command(python=sys.executable, modules=("torch._dynamo",)):  # an optimizer imports the compiler
            address = f"{cleanup.enter_context(tempfile.TemporaryDirectory())}/socket"
            script = [python, str(SUPPORT / "warm.py")]
            server = subprocess.Popen([*script, "serve", address, *modules], env=ENVIRONMENT, stdout=subprocess.PIPE)
            cleanup.enter_context(server)
            cleanup.callback(server.kill)
            assert server.stdout.readline() == b"ready\n"
            return [*script, address]

        yield command if sys.platform == "linux" else None


@pytest.fixture(autouse=True)
def warm_host(request, warm_python, monkeypatch):
    is_about_launching = request.path.stem in (
        "test_launch",
        "test_fallback",
        "test_install",
        "test_burn",
        "test_env",
    )
    if warm_python is not None and not is_about_launching:
        modules = ("whynan.cli", "whynan.run.watch", "whynan.render.html", "whynan.stack.audit")
        draws = {"host", "contract", "rewind", "data", "heal"} & {request.path.parent.name}
        script = SUPPORT / ("host.py" if draws else "host_without_plots.py")
        command = staticmethod(lambda: [*warm_python(sys.executable, modules), str(script)])
        monkeypatch.setattr(Job, "warm_host", command)


@pytest.fixture
def job(tmp_path, warm_python):
    return Job(tmp_path, warm_python)


@pytest.fixture
def cold_job(tmp_path):
    return Job(tmp_path)


@pytest.fixture(scope="session")
def needs_cuda():
    if subprocess.run([sys.executable, "-c", "import torch; exit(not torch.cuda.is_available())"]).returncode:
        pytest.skip("no CUDA device")
