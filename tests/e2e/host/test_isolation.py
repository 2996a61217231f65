"""The training's PYTHONPATH is the training's alone."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from harness import TESTS, WHYNAN

import whynan
from whynan.base.isolation import DEPENDENCIES

SCRIPT = [shutil.which("whynan", path=str(Path(sys.executable).parent))]
PACKAGES = sysconfig.get_path("purelib")
SOURCE = str(Path(whynan.__file__).parents[1])
# It imports most of what whynan needs.
DRAW_PAGE = ["report", str(TESTS / "stored" / "report.json"), "--format", "html"]


@pytest.fixture
def theirs(tmp_path):
    """A folder whose every module fails on import. whynan's libraries try for the last two, and do without."""
    folder = tmp_path / "theirs"
    folder.mkdir()
    for name in (*DEPENDENCIES, "logs", "text", "typing", "json", "statistics", "linkify_it", "winreg"):
        (folder / f"{name}.py").write_text(f"raise RuntimeError('the training\\'s {name}')")
    return folder


def execute(command, folder, *search_path):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, search_path))}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=120)


def assert_draws(command, folder, *search_path):
    done = execute([*command, *DRAW_PAGE], folder, *search_path)
    assert (done.returncode, done.stderr) == (86, "")
    assert "<svg" in done.stdout


@pytest.mark.parametrize("command", [SCRIPT, WHYNAN], ids=["script", "module"])
def test_their_modules_are_not_imported(command, theirs, tmp_path):
    assert_draws(command, tmp_path, theirs)


def test_current_folder_is_not_imported_from(theirs):
    assert_draws(WHYNAN, theirs)


def test_own_site_packages_may_be_on_the_path_too(theirs, tmp_path):
    assert_draws(WHYNAN, tmp_path, theirs, PACKAGES, SOURCE)


def test_package_that_their_sitecustomize_imported_is_replaced(tmp_path):
    (tmp_path / "numpy.py").write_text("")
    (tmp_path / "sitecustomize.py").write_text("import numpy")
    assert_draws(SCRIPT, tmp_path, tmp_path)


def test_training_gets_its_own_modules(theirs, tmp_path):
    for name in ("typing", "json"):  # the probe runs in their interpreter, and needs its standard library
        (theirs / f"{name}.py").unlink()
    (theirs / "numpy.py").write_text("origin = 'theirs'")
    code = "import os, numpy; print(numpy.origin, *os.environ['PYTHONPATH'].split(os.pathsep)[1:])"
    done = execute([*SCRIPT, "run", "--", sys.executable, "-c", code], tmp_path, "theirs", "missing")
    assert (done.returncode, done.stdout) == (0, "theirs theirs missing\n"), done.stderr


@pytest.fixture
def bare_python(tmp_path):
    venv.create(tmp_path / "bare", symlinks=os.name != "nt")
    return str(tmp_path / "bare" / ("Scripts" if os.name == "nt" else "bin") / "python")


def test_whynan_may_come_from_environment_modules(bare_python, theirs, tmp_path):
    assert_draws([bare_python, "-m", "whynan"], tmp_path, theirs, SOURCE, PACKAGES)


def test_folder_with_most_dependencies_outranks_their_installed_numpy(bare_python, tmp_path):
    (tmp_path / "numpy-1.0.dist-info").mkdir()
    (tmp_path / "numpy.py").write_text("raise RuntimeError")
    assert_draws([bare_python, "-m", "whynan"], tmp_path, tmp_path, SOURCE, PACKAGES)


@pytest.mark.skipif(os.name == "nt", reason="makes symbolic links")
def test_whynan_may_come_from_a_target_folder(bare_python, theirs, tmp_path):
    target = tmp_path / "target"
    target.mkdir()
    for package in (Path(SOURCE, "whynan"), *Path(PACKAGES).iterdir()):
        if not (target / package.name).exists():
            (target / package.name).symlink_to(package)
    (theirs / "numpy-1.0.dist-info").mkdir()
    for name in ("linkify_it", "winreg"):
        (theirs / f"{name}.py").unlink()
    assert_draws([bare_python, "-m", "whynan"], tmp_path, theirs, target)


def test_watch_leaves_the_path_alone(tmp_path):
    code = "import sys; before = sys.path[:]; import whynan\nwith whynan.watch(): print(sys.path == before)\n"
    done = execute([sys.executable, "-c", code + "print(sys.path == before)"], tmp_path, tmp_path / "theirs")
    assert done.stdout == "True\nTrue\n", done.stderr
