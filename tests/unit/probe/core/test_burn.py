"""The schedule and the verdict, with checks whose results are scripted."""

import itertools
from types import SimpleNamespace

import pytest

from whynan.burn import cards
from whynan.probe.core.burn.schedule import Burn, Check, Mismatch, Setup
from whynan.probe.core.burn.verdict import judge

WRONG, ELSEWHERE, ALL_WRONG = (Mismatch(count, 1000, at, "nan", "1.0") for count, at in ((1, 3), (1, 4), (1000, 0)))


def scripted(*results, kind="compute", device="a", dtype=None, name="work"):
    upcoming = itertools.cycle(results)

    def attempt():
        result = next(upcoming)
        if isinstance(result, Exception):
            raise result
        return result

    return Check(kind, name, (device,), lambda: Setup("small", attempt), dtype)


def verdict(*checks, card_faults=()):
    models = {"a": "one model", "twin": "one model", "b": "another"}
    devices = [{"device": device, "name": name, "is_cpu": False} for device, name in models.items()]
    result = judge(Burn(list(checks), {"devices": devices}, lambda state: None).run(0), None, False, list(card_faults))
    return result["status"], result["cause"]


@pytest.mark.parametrize(
    ("checks", "expected"),
    [
        ([scripted(None), scripted(TypeError("unsupported"), dtype="bfloat16")], ("passed", None)),
        ([scripted(None, RuntimeError("CUDA out of memory"))], ("passed", None)),
        ([scripted(None), scripted(RuntimeError("no kernel image"), dtype="float32")], ("incomplete", None)),
        ([scripted(None, RuntimeError("launch failure"))], ("failed", "unknown")),
        ([scripted(WRONG), scripted(None, device="b")], ("failed", "backend")),
        ([scripted(WRONG), scripted(None, device="twin")], ("failed", "hardware")),
        ([scripted(WRONG, ELSEWHERE)], ("failed", "unknown")),
        ([scripted(WRONG, MemoryError())], ("failed", "unknown")),
        ([scripted(WRONG, WRONG, WRONG, None)], ("failed", "hardware")),
        ([scripted(WRONG), scripted(None, WRONG, name="other")], ("failed", "hardware")),
        ([scripted(WRONG, kind="memory")], ("failed", "hardware")),
        ([scripted(ALL_WRONG, kind="memory")], ("failed", "backend")),
        ([scripted(WRONG), scripted(WRONG, kind="link")], ("failed", "distributed")),
    ],
)
def test_verdict(checks, expected):
    assert verdict(*checks) == expected


def test_only_uncorrected_errors_that_are_new_on_a_tested_card_fail_it(monkeypatch):
    def reading(heat, **counters):
        facts = {"name": "card", "serial": None, "temperature": heat, "error_counters": counters}
        return [SimpleNamespace(index=index, uuid=f"GPU-{uuid}", **facts) for index, uuid in enumerate(("aa", "bb"))]

    readings = [reading(40, corrected=0, uncorrected=5), reading(80, corrected=3, uncorrected=5)]
    monkeypatch.setattr(cards, "read_cards", iter([*readings, reading(70, corrected=3, uncorrected=7)]).__next__)
    watch, tested = cards.CardWatch(), [{"device": "cuda:0", "name": "card", "uuid": "bb"}]
    watch.read()
    assert cards.faults_of(watch.cards_of(tested)) == []
    watch.read()
    (card,) = watch.cards_of(tested)
    assert (card["index"], card["hottest"], cards.faults_of([card])) == (1, 80, ["uncorrected +2 on cuda:0"])
    assert verdict(scripted(None), card_faults=cards.faults_of([card])) == ("failed", "hardware")
