"""The hosts and cards that a verdict blames, for a scheduler to keep the next job off them."""

from whynan.base.schema import Json, Report
from whynan.probe.core.base.formats import Evidence

# The script's own hook, or its dtype, would do the same on any machine.
_NOT_THE_LINK = ("distributed.damaged-in-comm-hook", "distributed.overflow-in-reduction")
# A link has two ends. Of a larger job, most hosts would be innocent.
_MOST_HOSTS = 2


def suspects_in(report: Report, processes: list[Evidence]) -> list[Json]:
    finding = report["finding"]
    if not finding or finding["cause"] not in ("hardware", "distributed") or finding["rule"] in _NOT_THE_LINK:
        return []
    is_one_process = report["world_size"] is None
    host = finding["host"] or next((p["host"] for p in processes if is_one_process and p["finding"]), None)
    if host:
        return [{"host": host, "uuid": finding["device_uuid"], "device": finding["device"]}]
    # A collective does not tell which rank damaged it. With several launchers, each lists only its own ranks.
    ranks = report["ranks"]
    if len(ranks) != report["world_size"] or len({row["host"] for row in ranks}) > _MOST_HOSTS:
        return []
    cards = [(row["host"], card.get("uuid"), card.get("device")) for row in ranks for card in row["devices"] or [{}]]
    return [dict(zip(("host", "uuid", "device"), card, strict=True)) for card in dict.fromkeys(cards)]
