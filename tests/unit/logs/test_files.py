"""Logs as users save them, and the command around the reader."""

import gzip
import json
import math
import struct
import subprocess
import time

import pytest
from harness import ENVIRONMENT, WHYNAN
from tensorboardX import SummaryWriter
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.record_writer import RecordWriter

from whynan.base.errors import UsageError
from whynan.logs.events import event_lines
from whynan.logs.files import diagnose_file
from whynan.logs.reader import LogReader

RUN = dict(zip(range(500, 5000, 500), [2.31, 2.12, 2.2, 1.97, 1.85, 48.5, 91234.5, math.nan, math.nan], strict=True))
TEXT = "".join(f"step {step} loss {loss}\n" for step, loss in RUN.items())
GERMAN = str.maketrans(",.", ".,")


def rows(header, row):
    return "\n".join([header, *(row(step, loss) for step, loss in RUN.items()), ""])


def trainer_state(**options):
    history = [{"epoch": step / 9000, "learning_rate": 1e-4, "loss": loss, "step": step} for step, loss in RUN.items()]
    return json.dumps({"best_metric": None, "global_step": 4500, "log_history": history, "max_steps": 9000}, **options)


SAVED = {
    "plain": TEXT,
    "no last line end": TEXT.rstrip(),
    "crlf": TEXT.replace("\n", "\r\n"),
    "carriage returns": TEXT.replace("\n", "\r"),
    "colour": TEXT.replace("loss ", "\x1b[1mloss\x1b[0m \x1b[38;5;196m").replace("\n", "\x1b[0m\n"),
    "powershell": TEXT.replace("\n", "\r\n").encode("utf-16"),
    "big-endian utf-16": ("\ufeff" + TEXT).encode("utf-16-be"),
    "utf-8 with a mark": TEXT.encode("utf-8-sig"),
    "latin-1": ("Gerät: cuda\n" + TEXT).encode("latin-1"),
    "thousands in text": rows("", lambda step, loss: f"step: {step:,}, loss: {loss:,}"),
    "no-break spaces": TEXT.replace(" ", "\xa0"),
    "a stray nul": TEXT.replace("\n", "\0\n", 1),
    "capitals": TEXT.upper(),
    "csv with empty rows": rows("step,loss\n,", lambda step, loss: f"{step},{loss}\n"),
    "csv": rows("step,loss", lambda step, loss: f"{step},{loss}"),
    "csv with a title": rows("Run 7\n\nstep,loss", lambda step, loss: f"{step},{loss}"),
    "csv with float steps": rows("step,loss", lambda step, loss: f"{step:.3f},{loss}"),
    "tabs": rows("step\tloss", lambda step, loss: f"{step}\t{loss}"),
    "thousands with commas": rows("step,loss", lambda step, loss: f'"{step:,}","{loss:,}"'),
    "thousands with points": rows("step;loss", lambda step, loss: f"{step:,};{loss:,}".translate(GERMAN)),
    "thousands with spaces": rows("step;loss", lambda step, loss: f"{step:,};{loss:,}".replace(",", "\xa0")),
    "json lines": rows("", lambda step, loss: json.dumps({"loss": loss, "step": step})),
    "trainer state": trainer_state(indent=2),
    "compact trainer state": trainer_state(),
}


def saved(folder, content):
    path = folder / "train.log"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return str(path)


def assert_is_the_run(result):
    assert (result["status"], result["first_bad_step"]) == ("nonfinite", 4000)
    assert result["pattern"] == "growth_then_permanent"
    expected = [(step, None if math.isnan(loss) else loss) for step, loss in RUN.items()]
    assert [(point["step"], point["loss"]) for point in result["curve"]] == expected


def whynan_log(*arguments, stdin=b""):
    done = subprocess.run([*WHYNAN, "log", *arguments], input=stdin, capture_output=True, env=ENVIRONMENT, timeout=60)
    return done.returncode, done.stdout.decode(), done.stderr.decode()


@pytest.mark.parametrize("form", SAVED)
def test_every_saved_form_gives_the_same_result(tmp_path, form):
    assert_is_the_run(diagnose_file(saved(tmp_path, SAVED[form])))


@pytest.mark.parametrize("form", ["colour", "crlf", "compact trainer state"])
def test_pieces_may_end_anywhere(form):
    reader = LogReader()
    for character in SAVED[form]:
        reader.feed(character)
    assert_is_the_run(reader.diagnosis())


def test_an_event_file_that_is_still_being_written(tmp_path):
    with SummaryWriter(str(tmp_path)) as writer:
        for step, loss in RUN.items():
            writer.add_scalar("Loss/train", loss, step)
            writer.add_scalar("Accuracy/train", math.nan, step)
        writer.add_text("notes", "the last record is cut short")
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:-20])
    assert_is_the_run(diagnose_file(str(path)))


@pytest.mark.parametrize(("tag", "status"), [("train/kl", "warning"), ("train/accuracy", "healthy")])
def test_an_event_file_with_a_nan_under_another_tag(tmp_path, tag, status):
    with SummaryWriter(str(tmp_path)) as writer:
        for step in range(1, 9):
            writer.add_scalar("train/loss", 2.1, step)
            writer.add_scalar(tag, math.nan if step > 5 else 0.3, step)
    assert diagnose_file(str(next(tmp_path.iterdir())))["status"] == status


def test_an_event_file_with_tensors_as_tensorflow_2_writes(tmp_path):
    writer = RecordWriter(str(tmp_path / "events"))
    writer.write(Event(file_version="brain.Event:2").SerializeToString())
    for step, loss in RUN.items():
        event = Event(step=step)
        tensor = event.summary.value.add(tag="epoch_loss").tensor
        tensor.dtype, tensor.tensor_content = 1, struct.pack("<f", loss)
        writer.write(event.SerializeToString())
    writer.close()
    assert_is_the_run(diagnose_file(str(tmp_path / "events")))
    with (tmp_path / "events").open("ab") as file:
        file.write(b"\xff" * 40)
    with pytest.raises(UsageError, match="damaged"):
        diagnose_file(str(tmp_path / "events"))


@pytest.mark.parametrize(
    ("dtype", "stored"),
    [
        (19, [0x4100, 0xC100, 0, 0x7C00, 0x7E00]),
        (14, [0x4020, 0xC020, 0, 0x7F80, 0x7FC0]),
        (19, [0x40200000, -0x3FE00000, 0, 0x7F800000, 0x7FC00000]),
        (14, [0x40200000, -0x3FE00000, 0, 0x7F800000, 0x7FC00000]),
    ],
    ids=["tensorflow-float16", "tensorflow-bfloat16", "torch-float16", "torch-bfloat16"],
)
def test_an_event_file_with_16_bit_losses(tmp_path, dtype, stored):
    writer = RecordWriter(str(tmp_path / "events"))
    for step, bits in enumerate(stored):
        event = Event(step=step)
        event.summary.value.add(tag="loss", tensor={"dtype": dtype, "half_val": [bits]})
        writer.write(event.SerializeToString())
    writer.close()
    with (tmp_path / "events").open("rb") as file:
        assert [line.split()[-1] for line in event_lines(file, "events")] == ["2.5", "-2.5", "0", "inf", "nan"]


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "is empty"), (" \r\n\n", "is empty"), (gzip.compress(TEXT.encode()), "Unpack it")],
    ids=["empty", "blank", "compressed"],
)
def test_what_is_no_log_is_refused(tmp_path, content, message):
    with pytest.raises(UsageError, match=message):
        diagnose_file(saved(tmp_path, content))


def test_a_download_from_tensorboard_is_told_what_to_rename(tmp_path):
    download = rows("Wall time,Step,Value", lambda step, loss: f"1700000000.25,{step},{loss}")
    result = diagnose_file(saved(tmp_path, download))
    assert result["status"] == "unreadable" and "`loss` in the file's name" in result["notes"][0]
    assert_is_the_run(diagnose_file(saved(tmp_path, download.replace("Value", "loss"))))


@pytest.mark.parametrize(
    ("name", "header", "row"),
    [
        ("train_loss", "", "1700000000000 {loss} {step}"),
        ("run-7-tag-Loss_train.csv", "Wall time,Step,Value", "1700000000.25,{step},{loss}"),
    ],
)
def test_a_file_of_one_metric_is_known_by_its_name(tmp_path, name, header, row):
    (tmp_path / name).write_text(rows(header, lambda step, loss: row.format(step=step, loss=loss)))
    assert_is_the_run(diagnose_file(str(tmp_path / name)))


def test_a_folder_is_refused(tmp_path):
    with pytest.raises(UsageError, match="Cannot read"):
        diagnose_file(str(tmp_path))


def test_one_nan_is_found_in_a_log_long_enough_to_be_skimmed():
    lines = (f"step {n} loss {math.nan if n == 7000 else 2 + n % 7 / 10} {'.' * 900}\n" for n in range(1, 8000))
    reader = LogReader()
    reader.feed("".join(lines))
    result = reader.diagnosis()
    assert (result["first_bad_step"], result["line"]["number"], result["pattern"]) == (7000, 7000, "intermittent")
    assert "sampled" in result["notes"][-1]


def test_the_command_reads_standard_input():
    status, stdout, _ = whynan_log("--json", "-", stdin=SAVED["powershell"])
    assert status == 86
    assert_is_the_run(json.loads(stdout))


def test_the_command_shows_the_finding_and_keeps_markup_as_text(tmp_path):
    status, stdout, _ = whynan_log(saved(tmp_path, TEXT.replace("step", "[/red] step")))
    assert status == 86
    for part in ("[/red] step 4000 loss nan", "NaN/inf |", "divergence", "whynan run"):
        assert part in stdout


@pytest.mark.parametrize(("log", "status", "words"), [(b"step 1 loss 2.3\n", 0, "finite"), (b"Done.\n", 2, "No loss")])
def test_exit_statuses(log, status, words):
    found, stdout, _ = whynan_log("-", stdin=log)
    assert found == status
    assert words in stdout


def test_a_missing_file_gets_one_error(tmp_path):
    status, stdout, stderr = whynan_log(str(tmp_path / "none.log"))
    assert (status, stdout) == (2, "")
    assert "Cannot read" in stderr
    assert "Traceback" not in stderr


def test_a_long_run_of_digits_is_read_quickly():
    reader, began = LogReader(), time.process_time()
    reader.feed(f"loss,{'9' * 15000}x\n" * 3 + TEXT)
    assert_is_the_run(reader.diagnosis())
    assert time.process_time() - began < 2
