"""State that the forward pass reads and then writes, and of which the probe keeps no copy."""

from pathlib import Path

import pytest
from harness import assert_blames

SCRIPTS = Path(__file__).with_name("scripts")

CENTRED = """
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Linear(8, 8, bias=False)
            {make}
        def forward(self, x):
            h = self.embed(x * (1 + {read}))
            unit = h / h.norm(dim=1, keepdim=True)  # guilty
            new = unit.detach().mean(0) {spoil}
            {write}
            return unit
    model = Net()
    {fault}
    train(model, lambda step, x, y: F.cross_entropy(model(x), y))
"""
PARAMETER = "self.centre = nn.Parameter(torch.zeros(8), requires_grad=False)"
KEPT = {
    "a parameter": (PARAMETER, "self.centre", "self.centre.data.lerp_(new, 0.1)"),
    "a parameter's data": (PARAMETER, "self.centre", "self.centre.data = new"),
    "a new parameter": (PARAMETER, "self.centre", "self.centre = nn.Parameter(new, requires_grad=False)"),
    "a large buffer": ("self.register_buffer('bank', torch.zeros(40_000, 8))", "self.bank[0]", "self.bank[0] = new"),
    "an attribute": ("self.centre = torch.zeros(8)", "self.centre", "self.centre.copy_(new)"),
    "a list": ("self.seen = [torch.zeros(8)]", "torch.stack(self.seen).mean(0)", "self.seen.append(new)"),
}


def centred(kept, fault="", spoil=""):
    make, read, write = KEPT[kept]
    return CENTRED.format(make=make, read=read, write=write, fault=fault, spoil=spoil)


@pytest.mark.parametrize("kept", KEPT)
def test_what_the_bad_step_wrote_is_not_taken_for_its_cause(job, kept):
    ran = job.run(centred(kept, fault="X[43] = 0"))
    assert_blames(ran, "math", "div", step=5, samples=[3], confidence="likely", approximate_replay=True)


def test_a_bad_sample_is_still_singled_out(job):
    ran = job.run(centred("a parameter", fault="X[43] = math.nan"))
    assert (ran.finding["cause"], ran.finding["samples"], ran.outcomes["without_samples"]) == ("data", [3], "finite")


def test_what_an_earlier_step_wrote_is_state(job):
    ran = job.run(centred("a parameter", fault="X[43, 0] = 100", spoil="/ (x.max() < 50)"))
    assert (ran.finding["cause"], ran.finding["step"], ran.outcomes["reset_state"]) == ("state", 6, "finite")


def test_the_run_goes_on_with_the_state_that_it_had(job):
    source = centred("a parameter", fault="X[91] = 0") + "    print(model.centre.isnan().all().item())"
    assert job.run(source, "--no-stop").stdout == job.unwatched().stdout


def test_a_replay_that_fails_sooner_than_the_step_did_gives_no_cause(job):
    ran = job.run(SCRIPTS / "replay_fails_sooner_than_step.py")
    assert (ran.finding["cause"], ran.finding["step"]) == ("unknown", 5)
    assert "another fault" in ran.finding["summary"]
