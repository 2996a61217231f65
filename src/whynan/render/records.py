"""The bad records of a finding, as rows of text. They hold names and values, so public reports go without them."""

from collections.abc import Iterator

from rich.text import Text

from whynan.base.schema import Json
from whynan.probe.core.base.formats import Finding
from whynan.render.console import count, near, plain

TITLE = "Records"
_MOST_LISTED = 5


def named(record: Json) -> str:
    index = None if record["index"] is None else f"index {record['index']}"
    return f"{record['name']} ({index})" if record["name"] and index else str(record["name"] or index)


def tally(finding: Finding) -> str | None:
    """Counts alone, which a public report may show."""
    scan = finding.get("scan")
    if not scan or not (scan["records"] or scan["checked"]):
        return None
    bad = f"{len(scan['records']):,} {'is' if len(scan['records']) == 1 else 'are'} bad"
    if scan["complete"]:
        return f"{bad}, of all {count(scan['checked'], 'record')}"
    of = f" of {scan['total']:,}" if scan["total"] else ""
    return f"{bad}, of the {scan['checked']:,}{of} checked" + f": {scan['stopped_because']}" * bool(
        scan["stopped_because"]
    )


def rows(finding: Finding) -> Iterator[tuple[Text, ...]]:
    own, scan, comparison = finding.get("records") or [], finding.get("scan") or {}, finding.get("comparison")
    others = [record for record in scan.get("records", ()) if record not in own]
    for label, records in (("in this step", own), ("also bad" if own else "bad", others)):
        for number, record in enumerate(records[:_MOST_LISTED]):
            yield Text("" if number else label, "dim"), plain(named(record), "red" if records is own else "")
        if len(records) > _MOST_LISTED:
            yield Text(), Text(f"and {len(records) - _MOST_LISTED:,} more")
    if scan.get("file"):
        yield Text("list", "dim"), plain(near(scan["file"]))
    if comparison:
        wrong = [field for field in comparison["fields"] if field["wrong"]]
        for field in wrong or comparison["fields"]:
            yield plain(field["name"], "dim"), plain(field["wrong"] or "not shown to be the field at fault")
            yield Text(), plain(f"{field['bad']}, in {named(comparison['bad'])}")
            if field["normal"]:
                yield Text(), plain(f"{field['normal']}, in the normal {named(comparison['normal'])}", "dim")
    if path := finding.get("sample_file"):
        yield Text("saved", "dim"), plain(f"No record could be named, so the samples' values are in {near(path)}")
