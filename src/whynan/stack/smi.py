"""The cards in nvidia-smi's table, in its -q listing and in its CSV."""

import re
from collections.abc import Iterator

from whynan.stack.model import Gpu

_BUS = r"[\da-f]{4,8}:[\da-f]{2}:[\da-f]{2}\.\d"
_TABLE_ROW = re.compile(
    rf"(?:^|\|) ?(\d{{1,2}}) ([a-z][^|]{{1,50}}?) (?:On|Off|WDDM|TCC|MCDM) ?\| ?(?:{_BUS}|N/A)[^|]{{0,12}}\| ?(\w*)",
    re.I,
)
_TABLE_SENSORS = re.compile(r"(?:^|\|) ?(?:N/A|ERR!|\d{1,3}%) (?:(\d{1,3})C|ERR!) ")
_LISTING_START = re.compile(rf"GPU ({_BUS})$", re.I)
_FLAGS = {"yes": 1, "active": 1, "disabled": 1, "no": 0, "not active": 0, "enabled": 0}
# With NVML's numbers for them.
_RECOVERY_ACTIONS = {
    "none": 0,
    "reset": 1,
    "reboot": 2,
    "drain p2p": 3,
    "drain and reset": 4,
    "recover imex domain": 5,
    "bus reset": 6,
    "system reboot": 7,
}
# A pattern for "heading/key" of the listing, or for a CSV column.
_SIGNS = {
    "ecc_uncorrected": (
        r"volatile/[sd]ram uncorrectable.*|volatile double bit/total|ecc.errors.uncorrected.volatile.total"
    ),
    "ecc_corrected": r"volatile/[sd]ram correctable|volatile single bit/total|ecc.errors.corrected.volatile.total",
    "ecc_uncorrected_ever": (
        r"aggregate/[sd]ram uncorrectable.*|aggregate double bit/total|ecc.errors.uncorrected.aggregate.total"
    ),
    "ecc_off": r"ecc mode/current|ecc.mode.current",
    "rows_remapped": r"remapped rows/uncorrectable error|remapped_rows.uncorrectable",
    "remap_pending": r"remapped.rows.pending",
    "remap_failed": r".*/remapping failure occurred|remapped_rows.failure",
    "retirement_pending": r"retired.pages.pending.*|.*/pending page blacklist",
    "reset_required": r".*[/.]reset.required",
    "drain_recommended": r".*[/.]drain.and.reset.recommended",
    "recovery_action": r"(.*/)?gpu.recovery.action",
    "hardware_slowdown": r".*[/.]hw.(thermal.)?slowdown",
    "power_brake": r".*[/.]hw.power.brake.slowdown",
    "thermal_slowdown": r".*[/.]sw.thermal.slowdown",
    "pcie_replays": r".*/replays since reset",
    "link_width": r"link width/current|pcie.link.width.current",
    "most_link_width": r"link width/max|pcie.link.width.max",
    "temperature": r".*/gpu current temp|temperature.gpu",
}
_SIGN = re.compile("|".join(f"(?P<{sign}>{pattern})" for sign, pattern in _SIGNS.items()))
_TELLING_COLUMN = re.compile(
    r"driver_version|compute_cap|pci\.bus_id|memory\.total|ecc\.|remapped_rows\.|reset_status\.|gpu_recovery_action",
    re.I,
)
_QUERY = re.compile(r"--query-gpu[= ]([\w.,]{1,1000})", re.I)
_NAME_COLUMNS = ("name", "gpu_name")
_PLACE_COLUMNS = ("index", "pci.bus_id", "gpu_bus_id")
_LONGEST_LINE = 2000


def read_gpus(text: str) -> list[list[Gpu]]:
    """One list for each form. `text` has single spaces and no indentation, which pasting often loses anyway."""
    lines = [line for line in text.split("\n") if 0 < len(line) <= _LONGEST_LINE]
    return [list(_table(lines)), list(_listing(lines)), list(_csv(lines))]


def with_commas(lines: list[str]) -> Iterator[str]:
    """The CSV as nvidia-smi wrote it, where a spreadsheet has put tabs or an option has left out the header."""
    separator = ""
    for line in lines:
        if not (separator and separator in line):
            headers = (mark for mark in "\t|" if mark in line and _is_header(line.split(mark)))
            separator = next(headers, "")
        yield line.replace(separator, ",") if separator else line
        if "noheader" in line.lower() and (query := _QUERY.search(line)):
            yield query[1]


def _is_header(cells: list[str]) -> bool:
    return len(cells) > 1 and any(_TELLING_COLUMN.match(cell.strip(' "')) for cell in cells)


def _table(lines: list[str]) -> Iterator[Gpu]:
    for line, below in zip(lines, [*lines[1:], ""], strict=False):
        for row in _TABLE_ROW.finditer(line) if "|" in line else ():
            index, name, ecc = row.groups()
            signs = {"ecc_uncorrected": int(ecc[:18])} if ecc.isdecimal() else {"ecc_off": int(ecc == "Off")}
            if sensors := _TABLE_SENSORS.search(below):
                signs |= {"temperature": int(sensors[1] or 0), "sensor_error": int("ERR!" in below)}
            yield Gpu(name, place=index, signs=signs)


def _listing(lines: list[str]) -> Iterator[Gpu]:
    gpu, heading, period = Gpu(), "", ""
    for line in lines:
        key, colon, value = (part.strip() for part in line.partition(":"))
        key = key.lower()
        if start := _LISTING_START.search(line):
            if gpu.name or gpu.signs:
                yield gpu
            gpu, heading = Gpu(place=start[1]), ""
        elif not colon:
            period = key if key in ("volatile", "aggregate") else period
            heading = f"{period} {key}" if key in ("single bit", "double bit") else key
        elif key == "product name":
            if gpu.name:
                yield gpu
                gpu = Gpu()
            gpu.name = value[:80]
        elif len(key) < 50 and not heading.endswith("counters"):
            _note_sign(gpu, f"{heading[:50]}/{key}", value)
    if gpu.name or gpu.signs:
        yield gpu


def _csv(lines: list[str]) -> Iterator[Gpu]:
    columns: list[str] = []
    for line in lines:
        cells = [cell.strip(' "') for cell in re.split("[,;]", line)]
        if _is_header(cells) and not _QUERY.search(line):
            columns = [cell.lower() for cell in cells]
        elif len(cells) == len(columns):
            row = dict(zip(columns, cells, strict=True))
            name, place = (
                next((row[key] for key in keys if key in row), None) for keys in (_NAME_COLUMNS, _PLACE_COLUMNS)
            )
            capability = re.fullmatch(r"\d\d?\.\d", row.get("compute_cap", ""))
            gpu = Gpu(name, capability[0] if capability else None, place)
            for column, value in row.items():
                _note_sign(gpu, column[:80], value)
            if any(cells):
                yield gpu
        else:
            columns = []


def _note_sign(gpu: Gpu, key: str, value: str) -> None:
    found = _SIGN.fullmatch(key)
    number = re.fullmatch(r"(\d{1,18})(?:x| C)?", value)
    words = _RECOVERY_ACTIONS if found and found.lastgroup == "recovery_action" else _FLAGS
    amount = int(number[1]) if number else words.get(value.lower())
    if found and found.lastgroup and amount is not None:
        # Counts of several kinds of memory add up. Actions are codes, which do not.
        known = gpu.signs.get(found.lastgroup, 0)
        gpu.signs[found.lastgroup] = known + amount if words is _FLAGS else known or amount
