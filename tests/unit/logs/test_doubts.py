"""A NaN that a log hides must not pass as healthy, and one that is harmless must."""

import json
import math

import pytest

from unit.logs.test_formats import diagnosed

LOSSES = [round(2.4 - 0.05 * n + 0.03 * (n % 3), 4) for n in range(20)]
FIRST_BAD = 13
PLAIN = "step {n} | loss {x} | lr 1e-4"
# The header, a sound step and a bad one.
HIDDEN = {
    "running mean": ("", "step {n} loss {x} ({x})", "step {n} loss {x} (nan)"),
    "named mean": ("", "step {n} | loss={x} | ema={x}", "step {n} | loss={x} | ema=nan"),
    "unknown term": ("", "step {n} loss {x} kl 0.2", "step {n} loss {x} kl nan"),
    "unknown column": ("step,loss,kl", "{n},{x},0.2", "{n},{x},nan"),
    "no known name at all": ("", "step {n} g_gan: {x}", "step {n} g_gan: nan"),
    "name in another script": ("", "step {n} aux_loss 0.3 损失: {x}", "step {n} aux_loss 0.3 损失: nan"),
    "name like a bound": ("", "step {n} loss {x} max_margin_loss 0.2", "step {n} loss {x} max_margin_loss nan"),
    "blank total": ("step,loss,kl_loss", "{n},{x},0.2", "{n},,0.2"),
    "asterisks": ("", PLAIN, "step {n} | loss ******"),
    "missing key": ("", '{{"step": {n}, "loss": {x}}}', '{{"step": {n}}}'),
    "unknown message": ("", PLAIN, "step {n} | giving up on this one"),
    "guard without the word loss": ("", PLAIN, "WARNING: NaN detected at step {n}"),
    "skipped steps": ("", PLAIN, "step {n} | skipped"),
    "count": ("", "step {n} loss {x} nan_count 0", "step {n} loss {x} nan_count 3"),
    "count column": ("step,loss,nan_batches", "{n},{x},0", "{n},{x},1"),
    "flag": ("", "step {n} loss {x} is_nan=False", "step {n} loss {x} is_nan=True"),
    "zero for good": ("", '{{"current_steps": {n}, "loss": 0.03{n}}}', '{{"current_steps": {n}, "loss": 0.0}}'),
    "validation rows": ("step,split,loss", "{n},train,{x}\n{n},val,{x}", "{n},train,{x}\n{n},val,nan"),
    "validation after a comma": ("", "step {n} loss train: {x}, val: {x}", "step {n} loss train: {x}, val: nan"),
    "nested validation": (
        "",
        '{{"step": {n}, "loss": {x}, "val": {{"loss": {x}}}}}',
        '{{"step": {n}, "loss": {x}, "val": {{"loss": NaN}}}}',
    ),
}


def course(header, sound, bad):
    return "\n".join([header, *((sound if n < FIRST_BAD else bad).format(n=n, x=x) for n, x in enumerate(LOSSES, 1))])


def followed_by(line):
    return f"{course('', PLAIN, PLAIN)}\n{line}\n"


@pytest.mark.parametrize("kind", HIDDEN)
def test_a_hidden_nan_is_a_warning_at_its_step(kind):
    header, sound, bad = HIDDEN[kind]
    result = diagnosed(course(header, sound, bad))
    assert (result["status"], result["first_bad_step"]) == ("warning", FIRST_BAD)
    assert diagnosed(course(header, sound, sound))["status"] in ("healthy", "unreadable")


@pytest.mark.parametrize(
    "bad",
    [
        "step {n} | non-finite loss, skipping",
        "Skipping batch {n} due to NaN loss",
        "step {n} | loss -1.#J",
        "step {n} | loss [0.2, nan]",
        "step {n} | loss tf.Tensor(nan, shape=(), dtype=float32)",
        "step {n} | loss nan | val: 0.31",
    ],
)
def test_a_nan_loss_in_another_shape(bad):
    result = diagnosed(course("", PLAIN, bad))
    assert (result["status"], result["first_bad_step"]) == ("nonfinite", FIRST_BAD)


def test_a_sentence_counts_when_the_script_printed_it_before():
    sentence = "Average loss in the last 100 steps is "
    assert diagnosed(course("", sentence + "{x}", sentence + "nan"))["status"] == "nonfinite"


@pytest.mark.parametrize(
    "line",
    [
        "Training diverged at step 21",
        "step 21 | train: nan | val: nan",
        "FloatingPointError: Minimum loss scale reached (0.0001). Your loss is probably exploding.",
    ],
)
def test_one_last_line_is_enough(line):
    assert diagnosed(followed_by(line))["status"] in ("warning", "nonfinite")


@pytest.mark.parametrize(("length", "last"), [(50, math.nan), (50, None), (4000, math.nan), (60_000, math.nan)])
def test_a_nan_at_the_end_of_a_list_of_losses(length, last):
    assert diagnosed(json.dumps({"loss": [2.125] * length + [last]}))["status"] == "warning"


@pytest.mark.parametrize(
    "line",
    [
        "Validation loss decreased (inf --> 0.512345).  Saving model ...",
        "Epoch 1: val_loss improved from inf to 0.41, saving model to best.h5",
        "Epoch 1: best val loss inf",
        "Epoch 1: NaN check passed",
        "Epoch 1 AUC: nan, F1: nan",
        "step 21 | nan grads: 0",
        "step 21 | tok/sec: inf",
        "step 21 | detection loss 1.4 | accuracy nan",
        "step 21: saving to /runs/nan_debug/last.pt",
        "Dropping 12 rows with NaN values",
        "callbacks: stop on NaN loss",
        "| road | nan | nan |",
    ],
)
def test_a_harmless_nan_is_healthy(line):
    assert diagnosed(followed_by(line))["status"] == "healthy"


def test_a_loss_that_is_printed_seldom_has_not_gone():
    log = "".join(f"step {n} | {'dt 3' if n % 50 else 'loss 2.1'}\n" for n in range(1, 240))
    assert diagnosed(log)["status"] == "healthy"


def test_a_policy_loss_of_zero_is_healthy():
    step = "{{'loss': 0.0, 'grad_norm': {x}, 'learning_rate': 5e-06, 'reward': 0.{n}, 'step': {n}}}"
    assert diagnosed(course("", step, step))["status"] == "healthy"


@pytest.mark.parametrize(("last", "status"), [(0.5, "healthy"), (math.nan, "warning")])
def test_nan_between_evaluations_is_a_placeholder(last, status):
    measured = {5: 0.9, 10: 0.7, 15: 0.6, 20: last}
    rows = (f"{n},{x},{measured.get(n, 'nan')},{0.8 if n in measured else 'nan'}\n" for n, x in enumerate(LOSSES, 1))
    assert diagnosed("epoch,loss,val_loss,val_acc\n" + "".join(rows))["status"] == status
