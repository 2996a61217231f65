"""Every link between the docs, and every page that the code names, exists."""

import re
from pathlib import Path

from whynan.probe.core.diagnose.rules.table import RULES
from whynan.render import manual

ROOT = Path(__file__).parents[2]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.MULTILINE | re.DOTALL)


def exists(page, anchor=""):
    if not page.exists() or not anchor:
        return page.exists()
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return anchor in {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_between_pages():
    broken = [
        f"{page.relative_to(ROOT)}: {path}#{anchor}"
        for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/*.md")]
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))
        if not exists(page.parent / path if path else page, anchor)
    ]
    assert not broken


def test_pages_that_the_code_names():
    sources = [*ROOT.glob("src/**/*.py"), *ROOT.glob("src/**/*.toml")]
    named = {page for each in sources for page in re.findall(r"(?<![\w/])docs/[\w/-]+\.md", each.read_text("utf-8"))}
    assert not [page for page in named if not exists(ROOT / page)]


def test_the_reference_lists_every_rule():
    lines = re.findall(r"^- \*\*(\w+):\*\* (.*)", prose(ROOT / "docs/reference/report.md"), re.MULTILINE)
    listed = {f"{cause}.{name}" for cause, names in lines for name in re.findall(r"`(.*?)`", names)}
    assert listed == {rule.id for rule in RULES}


def test_each_cause_has_its_section():
    for cause in manual.CAUSES:
        path, anchor = manual.reference(cause).split("#")
        assert anchor == cause and exists(ROOT / path, anchor) and manual.section(cause).strip()
