"""Write the files that the first fix consists of, and say how to apply them."""

import contextlib
import csv
import io

from whynan.base.schema import Json, Report
from whynan.base.shell import command_line
from whynan.report.patch import patch_of
from whynan.report.run_folder import PATCH_NAME, RECORDS_NAME, SUSPECTS_NAME, RunFolder
from whynan.report.suspects import suspects_in


def with_files(report: Report, folder: RunFolder) -> Report:
    finding, heal, given = report["finding"], report["heal"], report["remedies"]
    first: Json = finding["fixes"][0] if finding and finding["fixes"] else {}
    for fix in finding["fixes"] if finding else ():
        patch = patch_of(fix["edits"]) if fix.get("edits") and not report["hearsay"] else None
        fix["patch"] = patch and patch.decode(errors="replace")
        if patch and fix is first:
            with contextlib.suppress(OSError):
                report["apply"] = command_line("git", "apply", folder.save_file(PATCH_NAME, patch))
    remedies = heal["remedies"] if heal and heal["remedies"] else [first["remedy"]] if first.get("remedy") else []
    path = folder.save_remedies([*given, *(each for each in remedies if each not in given)]) if remedies else None
    if heal and heal["remedies"]:
        heal["remedies_file"] = path
    elif path:
        report["apply"] = command_line("whynan", "run", "--remedies", path, "--", *(report["command"] or ["COMMAND"]))
    scan = finding.get("scan") if finding else None
    if scan and scan["records"]:
        with contextlib.suppress(OSError):
            scan["file"] = folder.save_file(RECORDS_NAME, _table_of(scan["records"]).encode(errors="surrogateescape"))
    if suspects := suspects_in(report, folder.processes()):
        table = "".join(f"{each['host']}\t{each['uuid'] or '-'}\t{each['device'] or '-'}\n" for each in suspects)
        with contextlib.suppress(OSError):
            report["suspects"] = {"file": folder.save_file(SUSPECTS_NAME, table.encode()), "devices": suspects}
    return report


def _table_of(records: list[Json]) -> str:
    text = io.StringIO()
    csv.writer(text, delimiter="\t", lineterminator="\n").writerows((each["index"], each["name"]) for each in records)
    return text.getvalue()
