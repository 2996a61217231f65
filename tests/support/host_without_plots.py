"""The command, for tests that do not look at the page. Its plots take a third of a short test's time."""

from whynan.cli import main
from whynan.render import html

html.plots_of = lambda page: []
main()
