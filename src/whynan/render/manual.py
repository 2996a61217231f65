"""The docs' section on each cause."""

import re
from pathlib import Path

from rich.text import Text

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries a copy; a clone has the original.
_PAGE = next(
    (each for each in (_PACKAGE / "causes.md", _PACKAGE.parents[1] / "docs" / "causes.md") if each.exists()), None
)
CAUSES = ("data", "math", "precision", "divergence", "state", "backend", "hardware", "distributed", "unknown")


def reference(cause: str) -> str:
    return f"docs/causes.md#{cause if cause in CAUSES else 'unknown'}"


def link(cause: str) -> Text:
    anchor = reference(cause).partition("#")[2]
    return Text(f"{_PAGE}#{anchor}", f"link {_PAGE.as_uri()}#{anchor}") if _PAGE else Text(reference(cause))


def section(cause: str) -> str:
    """As Markdown, with links to other pages reduced to their text."""
    text = _PAGE.read_text(encoding="utf-8") if _PAGE and cause in CAUSES else ""
    body = text.partition(f"\n## {cause}\n")[2].partition("\n## ")[0]
    return re.sub(r"\[([^]]*)\]\([^)]*\)", r"\1", body)
