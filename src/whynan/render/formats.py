"""Write a saved result in the format that was asked for."""

import json
import sys
from collections.abc import Callable
from pathlib import Path

from rich.console import RenderableType

from whynan.errors import UsageError
from whynan.render import burned, compared, console, logged, markdown, pages, terminal
from whynan.store import PAGE_NAME, Json

_FOR_TERMINAL: dict[str, Callable[[Json], RenderableType]] = {
    pages.COMPARE: compared.comparison,
    pages.LOG: logged.diagnosis,
    pages.BURN: burned.outcome,
}


def write(saved: Json, style: str, folder: Path) -> None:
    if style == "terminal":
        console.show(_FOR_TERMINAL.get(saved.get("kind", ""), terminal.saved_run)(saved), stderr=False)
    elif style == "html":
        _write_page(saved, folder / PAGE_NAME)
    else:
        text = json.dumps(saved, indent=1) + "\n" if style == "json" else markdown.markdown(pages.page_of(saved))
        sys.stdout.buffer.write(text.encode())


def _write_page(saved: Json, path: Path) -> None:
    """Into a pipe or a file as it is. A terminal gets the path of a file in its place."""
    from whynan.render import html

    page = html.document(pages.page_of(saved)).encode()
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
