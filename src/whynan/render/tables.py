"""Rows of text as indented tables, for the terminal."""

from collections.abc import Iterable, Mapping

from rich.console import RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text


def titled(sections: Mapping[str, Iterable[tuple[Text, ...]]]) -> list[RenderableType]:
    filled = {title: listed for title, content in sections.items() if (listed := list(content))}
    return [part for title, listed in filled.items() for part in (Text(), Text(title, "bold"), indented(table(listed)))]


def table(content: Iterable[tuple[RenderableType, ...]]) -> Table:
    grid = Table.grid(padding=(0, 2))
    for row in content:
        while len(grid.columns) < len(row):
            grid.add_column(overflow="fold", no_wrap=len(grid.columns) < len(row) - 1)
        grid.add_row(*row)
    return grid


def indented(content: RenderableType) -> Padding:
    return Padding(content, (0, 0, 0, 2), expand=False)
