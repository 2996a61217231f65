"""On an accelerator, an update costs one read, and a check that comes late finds what a prompt one would."""

import pytest
from harness import assert_blames, machine

ACCUMULATING = """
    from machine import counts, device
    model = mlp().to(device)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for step in range(48):
        x, y = (each.to(device) for each in batch(step))
        if step == 24:
            counts.clear()
        out = model(x)
        loss = (out * (step != {bad_step})).square().sum().sqrt() + F.cross_entropy(out, y)  # {loss}
        loss.backward()
        if step % 4 == 3:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.param_groups[0]["lr"] = 1e-2
            optimizer.step()  # {update}
            optimizer.zero_grad()
            with torch.no_grad():
                model.eval()(x), model(x), model.train()
    print(counts["download"] + counts["_local_scalar_dense"])
"""


def on_device(job, fault="pass", bad_step=-1, loss="", update=""):
    job.write(machine(fault), "machine.py", prelude="")
    return job.write(ACCUMULATING.format(bad_step=bad_step, loss=loss, update=update))


def test_an_update_adds_one_read_whatever_the_accumulation_and_evaluation(job):
    watched, plain = on_device(job).watched(), job.unwatched()
    assert (watched.report["status"], watched.report["steps_watched"], watched.report["updates"]) == ("healthy", 48, 12)
    assert int(watched.stdout) - int(plain.stdout) == 6
    assert None not in watched.report["history"]["loss"]


@pytest.mark.parametrize("bad_step", [29, 31])
def test_a_bad_pass_amid_an_accumulation_is_the_one_that_is_blamed(job, bad_step):
    ran = on_device(job, bad_step=bad_step, loss="guilty").watched()
    assert_blames(ran, "math", "sqrt", step=bad_step, updates=7, weights_hit=False)


def test_an_update_that_spoils_a_weight_is_blamed_and_not_the_next_step(job):
    fault = "if 'addcdiv' in name and counts['addmm'] > 30: outputs[0].view(-1)[0] = math.nan"
    ran = on_device(job, fault, update="guilty").watched()
    assert_blames(ran, "backend", "addcdiv", phase="update", step=11, updates=2, weights_hit=True)
