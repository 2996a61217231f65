"""whynan's own output. Under `run` it goes to stderr. Text that came from the user stays text."""

import os
import re
from functools import cache
from pathlib import Path

from rich.console import Console, RenderableType
from rich.text import Text

_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


@cache
def console(stderr: bool = True) -> Console:
    width = None if Console(stderr=stderr).is_terminal else 110
    return Console(stderr=stderr, force_jupyter=False, highlight=False, markup=False, emoji=False, width=width)


def plain(value: object, style: str = "") -> Text:
    """No markup is read, and control characters are shown instead of obeyed."""
    return Text(_CONTROL.sub(lambda found: ascii(found[0])[1:-1], str(value)), style=style)


def say(message: str) -> None:
    console().print(Text.assemble(("whynan: ", "bold"), plain(message)), soft_wrap=True)


def show(content: RenderableType, stderr: bool = True) -> None:
    """Without the spaces that pad a table's rows, which would wrap when pasted."""
    for segments in console(stderr).render_lines(content, pad=False):
        line = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
        line.rstrip()
        console(stderr).print(line, soft_wrap=True)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def near(path: str) -> str:
    return str(Path(path).relative_to(os.getcwd())) if Path(path).is_relative_to(os.getcwd()) else path
