"""Jobs of several ranks: who is blamed, and that nobody hangs."""

import pytest

from whynan.probe.core.diagnose import faulty_rank


@pytest.mark.parametrize(
    ("accounts", "kind", "lead_rank"),
    [
        ([{}, {"gradient_norm": None}], "reduction", 0),
        ([{"loss": float("nan"), "communicates": True}] * 2, "unplaced", 0),
        ([{}, {"loss": float("nan"), "present": False}], "unplaced", 0),
        ([{"saw_fault": True, "phase": "update", "fails_alone": True}, {"gradient_norm": float("nan")}], "own", 1),
        ([{"step": 4, "loss": float("nan"), "fails_alone": True}, {"gradient_norm": float("nan")}], "own", 1),
    ],
)
def test_ruling(accounts, kind, lead_rank):
    usual = {"step": 3, "loss": 1.0, "gradient_norm": 1.0, "present": True}
    ruled = faulty_rank.rule([faulty_rank.RankReport(rank, **{**usual, **own}) for rank, own in enumerate(accounts)], 2)
    assert (ruled.kind, ruled.lead_rank, ruled.measured) == (kind, lead_rank, False)
