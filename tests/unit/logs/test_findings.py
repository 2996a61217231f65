"""The traps in trainers' output, and the rules that rank suspects."""

import math

import pytest

from unit.logs.test_formats import SOUND, diagnosed

NAN = math.nan


def head(value, count=3, iou=None):
    iou = value if iou is None else iou
    return f"Region 82 Avg IOU: {iou:f}, Class: {iou:f}, Obj: {iou:f}, No Obj: {value:f}, .5R: 0.0, count: {count}\n"


def iteration(step, loss, rate=0.001):
    return f"{step}: {loss:f}, {loss:f} avg, {rate:f} rate, 0.4 seconds, {step * 64} images\n"


def darknet_breaking_mid_batch(losses, rate):
    log = "Tensor Cores are disabled until the first 3000 iterations are reached.\n"
    log += "".join(head(0.4) * 4 + iteration(step, loss, rate) for step, loss in enumerate(losses, 1))
    return log + head(0.4) * 2 + head(NAN) * 2 + iteration(len(losses) + 1, NAN, rate)


def megatron(step, loss, scale):
    field = "" if loss is None else f" lm loss: {loss:E} |"
    start = f"iteration {step}/ 900 | consumed samples: 8 | elapsed time per iteration (ms): 9.0"
    return f"{start} |{field} loss scale: {scale} |\n"


def steps(losses, first=1):
    return "".join(f"step {step} loss {loss}\n" for step, loss in enumerate(losses, first))


def causes(result, key="suspects"):
    return [each["cause"] for each in result[key]]


def test_nan_on_a_head_with_no_objects_is_harmless():
    result = diagnosed("".join(head(0.4) + head(0.4, 0, NAN) + iteration(n, x) for n, x in enumerate(SOUND, 1)))
    assert result["status"] == "healthy"
    assert "count: 0 is harmless" in result["notes"][0]


def test_no_objects_on_any_head_points_to_the_labels():
    result = diagnosed("".join(head(0.4, 0, NAN) * 3 + iteration(n, x) for n, x in enumerate(SOUND, 1)))
    assert (result["status"], causes(result)[0]) == ("warning", "data")
    assert result["next"]["command"] == "whynan dataset PATH"


def test_a_nan_between_two_updates_of_a_calm_run_points_to_the_card():
    result = diagnosed(darknet_breaking_mid_batch([812.0, 809.5, 815.1, 811.3], rate=0))
    assert (result["first_bad_step"], causes(result)[0], result["next"]["command"]) == (5, "hardware", "whynan burn")
    assert [line["number"] for line in result["suspects"][0]["lines"]] == [23, 24]
    assert causes(result, "ruled_out") == ["divergence", "precision"]


def test_the_card_is_not_suspected_after_growth():
    result = diagnosed(darknet_breaking_mid_batch([812.0, 809.5, 9e4, 7e9], rate=0.01))
    assert causes(result)[0] == "divergence"
    assert "hardware" not in causes(result)


@pytest.mark.parametrize(("norm", "status"), [("nan", "nonfinite"), ("0.0", "warning")])
def test_a_nan_printed_as_zero(norm, status):
    records = [(loss, 1.5) for loss in SOUND] + [(0.0, norm)] * 3
    result = diagnosed("".join(f"{{'loss': {x}, 'grad_norm': {g}, 'learning_rate': 1e-05}}\n" for x, g in records))
    assert (result["status"], result["line"]["number"], result["pattern"]) == (status, 7, "sudden_permanent")


def test_a_loss_that_is_learnt_away_is_healthy():
    assert diagnosed(steps([2.3, 0.4, 0.03, 0.002, 0.0001] + [0.0] * 9))["status"] == "healthy"


def test_a_vanished_loss_field():
    result = diagnosed("".join(megatron(n, x, 1.0) for n, x in enumerate(SOUND + [None] * 3, 1)))
    assert (result["status"], result["first_bad_step"]) == ("nonfinite", 7)


def test_steps_skipped_at_start_up_are_healthy():
    log = "".join(megatron(n, x, 2.0 ** max(20 - n, 16)) for n, x in enumerate([None] * 4 + SOUND, 1))
    assert diagnosed(log)["status"] == "healthy"


@pytest.mark.parametrize(("lowest", "status", "suspects"), [(13, "healthy", []), (0, "warning", ["precision"])])
def test_overflows_matter_only_when_the_scale_collapses(lowest, status, suspects):
    message = "OVERFLOW! Rank 0 Skipping step. Attempted loss scale: {}, reducing to {}\n"
    overflows = "".join(message.format(2 ** (power + 1), 2**power) for power in range(16, lowest - 1, -1))
    result = diagnosed(overflows + steps(SOUND))
    assert (result["status"], causes(result)[:1]) == (status, suspects)


@pytest.mark.parametrize(
    ("log", "status", "cause"),
    [
        ("fp16: True\n" + steps([*SOUND, NAN]), "nonfinite", "precision"),
        ("world_size: 4\n" + steps([NAN] * 3), "nonfinite", "distributed"),
        (steps([*SOUND, NAN, 1.8]), "nonfinite", "data"),
        (steps(SOUND) + "step 7 loss nan loss_cls 0.4 loss_box nan\n", "nonfinite", "math"),
        (steps([*SOUND, NAN]) + "CUDA error: uncorrectable ECC error encountered\n", "nonfinite", "hardware"),
        (steps([*SOUND, 5e6, 8e9]), "warning", "divergence"),
        (steps(SOUND) + "step 6 val_loss nan\n", "warning", "precision"),
    ],
    ids=["fp16", "several devices", "recovers", "one term", "ecc", "finite explosion", "validation only"],
)
def test_the_first_suspect(log, status, cause):
    result = diagnosed(log)
    assert (result["status"], causes(result)[0]) == (status, cause)
    assert result["suspects"][0]["lines"]


def test_a_log_that_begins_after_the_onset_has_no_pattern():
    result = diagnosed(steps([NAN] * 3, first=5000))
    assert (result["status"], result["pattern"]) == ("nonfinite", None)
    assert "may have begun earlier" in result["notes"][0]


@pytest.mark.parametrize(
    "log", ["Loading...\nDone.\n", "step,loss\n", "step 1 accuracy 0.4\n", "loss_weight: 1.0\n", "Why is my loss nan?"]
)
def test_no_loss_is_unreadable_and_never_healthy(log):
    result = diagnosed(log)
    assert (result["status"], result["pattern"], result["suspects"]) == ("unreadable", None, [])


@pytest.mark.parametrize(
    ("header", "row", "blank"), [("step,loss\n", "{},{}\n", ""), ("", '{{"step":{},"loss":{}}}\n', "null")]
)
def test_a_nan_saved_as_an_empty_cell_or_null(header, row, blank):
    result = diagnosed(header + "".join(row.format(n, x) for n, x in enumerate(SOUND + [blank] * 3, 1)))
    assert (result["status"], result["first_bad_step"]) == ("warning", 7)


def test_rows_that_hold_only_another_metric_are_healthy():
    log = "step,lr,loss\n" + "".join(f"{n},0.01,{'' if n % 4 else 2.1}\n" for n in range(1, 16))
    assert diagnosed(log)["status"] == "healthy"


@pytest.mark.parametrize("losses", ["", "loss_dict = {'loss_cls': nan, 'loss_mask': 0.4}\n"])
def test_an_abort_gives_its_step(losses):
    result = diagnosed(f"FloatingPointError: Loss became infinite or NaN at iteration=41!\n{losses}")
    assert (result["status"], result["first_bad_step"]) == ("nonfinite", 41)
