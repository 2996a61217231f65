"""The tutorial and the examples print what their pages show."""

import re
import shlex
import shutil

import pytest
from harness import TESTS
from ranks_job import LOOPBACK

from whynan.render.manual import CAUSES

EXAMPLES = TESTS.parent / "examples"


def transcript(page):
    """Each command of the page's console blocks, with the lines shown under it."""
    blocks = re.findall(r"^```console\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)
    _, *commands = re.split(r"^\$ ", "".join(blocks), flags=re.MULTILINE)
    return [(shlex.split(command), shown) for command, *shown in map(str.splitlines, commands)]


def assert_prints(job, words, shown):
    match words:
        case ["whynan", "run", "train.py"]:
            ran = job.by_default(environment=LOOPBACK)
        case ["python", "train.py"]:
            ran = job.unwatched()
        case _:
            ran = job.execute(*words)
            assert ran.status == 0, ran.stderr
    # Where lines wrap, and how the two streams interleave, depends on the terminal.
    printed = " ".join((ran.stdout + ran.stderr).split())
    for line in shown:
        pattern = ".*".join(re.escape(" ".join(part.split())) for part in line.split("..."))
        assert re.search(pattern, printed), (line, ran.stdout + ran.stderr)
    return ran


def test_the_tutorial_cures_its_script(job):
    shutil.copy(EXAMPLES / "train.py", job.folder)
    *_, last = [assert_prints(job, *each) for each in transcript(TESTS.parent / "docs/tutorial.md")]
    assert (last.status, last.report["status"]) == (0, "healthy")


@pytest.mark.parametrize("cause", CAUSES)
def test_each_cause_has_an_example(job, cause):
    [(words, shown)] = [each for each in transcript(EXAMPLES / "README.md") if each[0][-1].startswith(f"{cause}_")]
    job.write(EXAMPLES / words[-1])
    assert assert_prints(job, [*words[:-1], "train.py"], shown).finding["cause"] == cause
