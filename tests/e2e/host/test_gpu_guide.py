import re
import shlex
import sys

import pytest
from harness import TESTS, on_faulty_device
from ranks_job import LAUNCHED, LOOPBACK, bad_sample, source_of

_, *SITUATIONS = (TESTS.parent / "docs/guides/suspect-gpu.md").read_text().split("\n## ")
# For each situation: the device's fault, and what each of its commands must print.
EXPECTED = [
    ("if name == 'gelu': outputs[0].mul_(math.inf)", ["cause: backend", "whynan:", "The loss fell"]),
    ("if name == 'nll_loss_forward' and calls % 4 == 0: outputs[0].mul_(math.nan)", ["share the cause", "separate at"]),
    ("pass", ["cause: data", "1 on HOST"]),
    ("pass", ["hardware", "after 0:0"]),
]


@pytest.mark.parametrize("number", range(len(SITUATIONS)))
@pytest.mark.slow
def test_each_command_does_what_the_page_says(job, number):
    fault, printed = EXPECTED[number]
    on_faulty_device(job, fault).write(source_of(bad_sample(rank=1), LAUNCHED), "ddp.py")
    losses = ["2.30"] * 30 + ["nan"] + ["2.30"] * 5 + ["nan"] + ["2.30"] * 5
    (job.folder / "train.log").write_text("".join(f"step {at} loss {loss} lr 1e-9\n" for at, loss in enumerate(losses)))
    commands = re.findall(r"^whynan (.*)", SITUATIONS[number], re.MULTILINE)
    for command, expected in zip(commands, printed, strict=True):
        command = command.replace("--minutes 5", f"--minutes 0.02 --device cpu --python {sys.executable}")
        command = command.replace(" train.py", f" -- {shlex.join(job.python)} train.py")
        ran = job.whynan(*shlex.split(command), environment=LOOPBACK)
        assert expected in ran.stdout + ran.stderr, (command, ran.stdout + ran.stderr)
