"""Records that are too long, nested or spread over lines, made into one flat line."""

import re

from whynan.logs.fields import is_held_out, role_of
from whynan.logs.numerals import NUMBER

LONGEST_LINE = 16_000
_JSON_MEMBER = re.compile(r'"[^"]{1,100}": ?[^{\[:]{0,200}$')
_BOXED_PAIR = re.compile(rf"\| +([a-z][\w/.]*) +\| +(?:({NUMBER}) +)?\|", re.IGNORECASE)  # as in Stable-Baselines3
_NESTED = re.compile(r"""['"]([\w/]{1,40})['"]: ?\{([^{}]{1,2000})\}""")
_KEY = re.compile(r"""(['"])(?=[\w/]{1,40}['"]:)""")
_NAN = re.compile(r"\b(?:nan|inf|infinity)\b", re.IGNORECASE)


def shortened(text: str) -> str:
    """The start of a line that is too long, and the first NaN in the rest."""
    if len(text) <= LONGEST_LINE:
        return text
    cut = LONGEST_LINE - 100
    found = _NAN.search(text, cut)
    return f"{text[:cut]} {text[max(cut, found.start() - 60) : found.end()] if found else ''} "


def as_member(text: str) -> str | None:
    """A line's part of a record that has one name a line: an indented JSON object, or a box."""
    if text.startswith('"'):
        return text if _JSON_MEMBER.match(text) else None
    if text.startswith("|") and (boxed := _BOXED_PAIR.fullmatch(text)):
        return f"{boxed[1]}: {boxed[2]} |" if boxed[2] else f"{boxed[1]} |"
    return None


def flattened(lowered: str) -> str:
    """`"loss": {"box": 1}` as `"loss/box": 1`."""
    return _NESTED.sub(_with_outer_name, lowered) if "}" in lowered else lowered


def _with_outer_name(nested: re.Match[str]) -> str:
    name = nested[1]
    return _KEY.sub(rf"\g<1>{name}/", nested[2]) if role_of(name) == "loss" or is_held_out(name) else nested[0]
