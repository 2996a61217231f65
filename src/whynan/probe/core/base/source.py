"""Read the user's source. Whatever is quoted has its secrets masked."""

from __future__ import annotations

import linecache
import re
from functools import lru_cache

from . import secrets
from .locations import Site


def text_of(site: Site) -> str:
    return "".join(text for _, text in context_of(site, 0)).strip()


def is_quoted_by(site: Site, quote: str) -> bool:
    """A mask in the quote stands for anything, so it also outlives a change of the secret."""
    return secrets.hidden_in(quote, linecache.getline(site.file, site.line).strip()) is not None


def context_of(site: Site, reach: int = 3) -> list[tuple[int, str]]:
    lines = linecache.getlines(site.file)
    masked = _masked_lines("".join(lines))
    numbers = range(max(1, site.line - reach), min(site.line + reach, len(lines)) + 1)
    return [(number, masked[number - 1].rstrip()) for number in numbers]


@lru_cache(maxsize=8)
def _masked_lines(source: str) -> list[str]:
    """The file is read from its top, since the name that gives a secret away may be many lines above it."""
    return secrets.mask_source(source).split("\n")


def tiny_literal(site: Site, below: float) -> float | None:
    """An epsilon on this line that a narrow dtype rounds to 0."""
    code = linecache.getline(site.file, site.line).partition("#")[0]
    numbers = map(float, re.findall(r"(?<![\w.])\d+\.?\d*[eE]-\d+", code))
    return next((number for number in numbers if 0 < number < below), None)
