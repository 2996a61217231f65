"""A report to paste into a bug tracker: no home folder, no host name and no training data."""

import platform
import re
from collections.abc import Iterator
from pathlib import Path

from whynan.render import manual
from whynan.render.console import plain
from whynan.render.pages import Page, Rows

_HOME = re.compile(r"(?:/(?:\w+/)?home\d*|/Users|[A-Za-z]:[\\/]+Users)[\\/]+[^\\/\s'\"]+|/root(?=/)", re.IGNORECASE)
_SPECIAL = re.compile(r"[\\`*\[\]<>|~&$]|(?<!\w)_|_(?!\w)|^[#+=-]")
# A tracker would notify a user, link an issue or load an address.
_REFERENCE = re.compile(r"(?<!\w)[@#](?=\w)|(?<=\w):(?=//)|(?<=www)\.")


def markdown(page: Page) -> str:
    return "\n\n".join(_Writer(page).blocks()) + "\n"


class _Writer:
    def __init__(self, page: Page) -> None:
        self._page = page
        names = {part for host in (*page.hosts, platform.node()) for part in (host, host.partition(".")[0]) if part}
        self._hosts = re.compile(
            rf"(?<![\w-])(?:{'|'.join(map(re.escape, sorted(names, key=len, reverse=True)))})(?![\w-])"
            if names
            else "(?!)"
        )

    def blocks(self) -> Iterator[str]:
        page = self._page
        yield f"### whynan: {self._text(page.headline)}"
        yield from map(self._text, filter(None, (page.summary, page.closing)))
        if page.context:
            yield self._text(page.place or "")
            lines = (f"{'>' if number == page.line else ' '} {number:4} {text}" for number, text in page.context)
            yield _fenced("\n".join(map(self._scrubbed, lines)))
        for title, rows in {"Fixes": page.fixes, "What happened": page.facts, **page.sections}.items():
            if rows:
                yield f"**{self._text(title)}**"
                yield self._list(rows)
        if page.path:
            yield "**Path:** " + self._text(" -> ".join(page.path))
        if page.cause:
            yield f"The cause is explained in whynan's `{manual.reference(page.cause)}`."

    def _list(self, rows: Rows) -> str:
        items: list[str] = []
        for row in rows:
            cells = [self._code(cell.plain) if cell.style == "cyan" else self._text(cell.plain) for cell in row if cell]
            items.append(("- " if row[0] or not items else "  - ") + ": ".join(cells))
        return "\n".join(items)

    def _scrubbed(self, text: str) -> str:
        home = str(Path.home())
        text = plain(text).plain.replace(home, "~") if len(home) > 1 else plain(text).plain
        return self._hosts.sub("HOST", _HOME.sub("~", text))

    def _text(self, text: str) -> str:
        escaped = _SPECIAL.sub(r"\\\g<0>", self._scrubbed(text))
        return _REFERENCE.sub(r"\g<0>&#8203;", escaped)

    def _code(self, text: str) -> str:
        fence = _fence(text, 1)
        return f"{fence} {self._scrubbed(text)} {fence}" if len(fence) > 1 else f"`{self._scrubbed(text)}`"


def _fence(text: str, shortest: int) -> str:
    return "`" * max(shortest, 1 + max(map(len, re.findall("`+", text)), default=0))


def _fenced(text: str) -> str:
    return f"{_fence(text, 3)}\n{text}\n{_fence(text, 3)}"
