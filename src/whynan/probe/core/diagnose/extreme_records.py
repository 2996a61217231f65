"""Name the records whose values are far outside the others', in the batch that kicked the weights and in the rest."""

from __future__ import annotations

import contextlib
import time
from statistics import median

from ..base.errors import NotRun
from ..data import names
from ..data.reader import reading
from ..data.sources import Delivery
from .facts import SCANNING, Scan
from .runner import ExperimentRunner

EXTREME = 20
_AT_A_TIME = 512
_MOST_RECORDS = 1000


def name(runner: ExperimentRunner, delivery: Delivery | None) -> None:
    facts = runner.facts
    if delivery is None or delivery.source.is_stream or not all(type(key) is int for key in delivery.keys):
        return
    keys, dataset = list(dict.fromkeys(delivery.keys)), delivery.source
    deadline = time.monotonic() + max(runner.seconds_left / 2, runner.scan_seconds)
    with contextlib.suppress(NotRun), reading(dataset) as reader:
        total = names.size_of(dataset.dataset) or 0
        sample = [*keys, *range(0, total, max(1, total // 16))]
        sizes = reader.ask(deadline, "magnitudes", sample)
        limits = {label: EXTREME * median(each.get(label, 0.0) for each in sizes) for label in sizes[0]}

        def fields_far_out(record: dict[str, float]) -> list[str]:
            return [label for label, size in record.items() if size > limits.get(label, 0) > 0]

        found = [key for key, record in zip(keys, sizes) if fields_far_out(record)]
        normal = next((key for key, record in zip(sample, sizes) if not fields_far_out(record)), None)
        if not found or normal is None:
            return
        wrong = fields_far_out(sizes[keys.index(found[0])])
        # Halfway, in orders of magnitude, from the usual to the least that did harm.
        harmful = {
            label: min(
                sizes[keys.index(key)][label] for key in found if label in fields_far_out(sizes[keys.index(key)])
            )
            for label in wrong
        }
        limits = {label: max(limits[label], (limits[label] / EXTREME * harmful[label]) ** 0.5) for label in wrong}
        facts.records = reader.ask(deadline, "identify", found, normal)
        (other,) = reader.ask(deadline, "identify", [normal], found[0])
        fields = reader.ask(deadline, "compare", found[0], normal, wrong)
        facts.comparison = {"bad": facts.records[0].to_json(), "normal": other.to_json(), "fields": fields}
        scan = facts.scan = Scan(names.kind_of(dataset.dataset), total, 0, list(facts.records))
        runner.announce(SCANNING)
        while scan.checked < total and len(scan.records) < _MOST_RECORDS:
            group = range(scan.checked, min(total, scan.checked + _AT_A_TIME))
            pairs = zip(group, reader.ask(deadline, "magnitudes", group))
            more = [key for key, record in pairs if fields_far_out(record) and key not in found]
            scan.records, scan.checked = (
                sorted(scan.records + reader.ask(deadline, "identify", more, normal)),
                group.stop,
            )
        scan.is_complete = scan.checked == total
