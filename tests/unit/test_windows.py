"""The parts of running on Windows that need none. `tests/wine` has the rest."""

import io
import sys
import zipfile

import pytest

from whynan.base.shell import quoted_for_windows
from whynan.launch.launchers import python_behind
from whynan.launch.signals import exit_as
from whynan.run.windows_console import Recoder


@pytest.mark.parametrize(
    ("word", "quoted"),
    [
        (r"whynan-out\runs\capsule.zip", r"whynan-out\runs\capsule.zip"),
        ("R&D", '"R&D"'),
        ("", '""'),
        ("C:\\my runs\\", '"C:\\my runs\\\\"'),
        (r'say \"hi"', r'"say \\""hi"""'),
    ],
)
def test_quoting(word, quoted):
    assert quoted_for_windows(word) == quoted


@pytest.mark.parametrize(("status", "passed"), [(0xC0000005, -0x3FFFFFFB), (86, 86)])
def test_status_fits_a_signed_long(status, passed):
    with pytest.raises(SystemExit) as ending:
        exit_as(status)
    assert ending.value.code == passed


def test_character_that_is_split_between_reads_stays_whole():
    recoder, rocket = Recoder("cp437"), "\U0001f680".encode()
    assert [recoder.to_utf8(part) for part in (b"a" + rocket[:2], rocket[2:])] == [b"a", rocket]


def test_other_programs_write_the_consoles_code_page():
    assert Recoder("cp936").to_utf8("损失 nan".encode("cp936")).decode() == "损失 nan"


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (f"#!{sys.executable}\n", [sys.executable]),
        (f'#!"{sys.executable}" -E\n\r\n', [sys.executable, "-E"]),
        ("#!/gone/python.exe\n", None),
        ("", None),
    ],
)
def test_python_behind_an_exe(tmp_path, line, words):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as script:
        script.writestr("__main__.py", "main()")
    (tmp_path / "torchrun.exe").write_bytes(b"MZ" + bytes(100_000) + line.encode() + archive.getvalue())
    assert python_behind(str(tmp_path / "torchrun.exe")) == words
