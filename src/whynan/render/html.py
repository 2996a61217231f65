"""The page: one file that asks for nothing else."""

from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markdown_it import MarkdownIt
from markupsafe import Markup

from whynan.render import manual
from whynan.render.console import plain
from whynan.render.pages import Page
from whynan.render.plots.page import plots_of

_TEMPLATES = Environment(
    loader=FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    undefined=StrictUndefined,
    # Shows control characters as the terminal does. Markup is whynan's own.
    finalize=lambda value: value if isinstance(value, Markup) else plain(value).plain,
    trim_blocks=True,
    lstrip_blocks=True,
)


def fragment(page: Page) -> str:
    """Its styles reach nothing outside it, so a notebook can show it among other output."""
    plots = [(plot.title, plot.caption, Markup(plot.svg)) for plot in plots_of(page)]
    about = Markup(MarkdownIt("js-default").render(manual.section(page.cause or "")))
    return _TEMPLATES.get_template("report.html").render(page=page, plots=plots, about=about)


def document(page: Page) -> str:
    return _TEMPLATES.get_template("document.html").render(page=page, body=Markup(fragment(page)))
