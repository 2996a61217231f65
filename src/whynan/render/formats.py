"""Write a saved result in the format that was asked for."""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rich.console import RenderableType

from whynan.base.errors import UsageError
from whynan.base.schema import Json, Saved
from whynan.render import burn_test, console, log_diagnosis, markdown, pages, run_comparison, terminal
from whynan.report.run_folder import PAGE_NAME

_FOR_TERMINAL: dict[str, Callable[[Any], RenderableType]] = {
    pages.COMPARE: run_comparison.comparison,
    pages.LOG: log_diagnosis.diagnosis,
    pages.BURN: burn_test.outcome,
}


def write(saved: Json, style: str, folder: Path) -> None:
    if style == "terminal":
        console.show(_FOR_TERMINAL.get(saved.get("kind", ""), terminal.saved_run)(saved), stderr=False)
    elif style == "html":
        _write_page(saved, folder / PAGE_NAME)
    else:
        text = json.dumps(saved, indent=1) + "\n" if style == "json" else markdown.markdown(pages.page_of(saved))
        sys.stdout.buffer.write(text.encode())


def draw_page(saved: Saved) -> str:
    from whynan.render import html  # its libraries take a moment to load

    return html.document(pages.page_of(saved))


def _write_page(saved: Json, path: Path) -> None:
    """Into a pipe or a file as it is. A terminal gets the path of a file in its place."""
    page = draw_page(saved).encode()
    if not sys.stdout.isatty():
        sys.stdout.buffer.write(page)
        return
    try:
        path.write_bytes(page)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}. Send the page elsewhere with > FILE.") from None
    console.say(f"Open {path} in a browser.")


def announce(saved: Path | OSError) -> None:
    console.say(
        f"The report could not be written: {saved.strerror}." if isinstance(saved, OSError) else f"Report: {saved}"
    )
