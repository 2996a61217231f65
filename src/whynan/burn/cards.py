"""What the driver says of the cards while they burn: temperatures and error counters."""

import time

from whynan.base.schema import Json
from whynan.stack.nvml import Card, read_cards

_SECONDS_BETWEEN_READINGS = 1.0


class CardWatch:
    def __init__(self) -> None:
        self._first: dict[int, Card] = {}
        self._last: dict[int, Card] = {}
        self._hottest: dict[int, int] = {}
        self.read()

    def read(self) -> None:
        self._read_at = time.monotonic()
        for card in read_cards():
            self._first.setdefault(card.index, card)
            self._last[card.index] = card
            if card.temperature is not None:
                self._hottest[card.index] = max(card.temperature, self._hottest.get(card.index, 0))

    def read_if_due(self) -> None:
        if time.monotonic() - self._read_at >= _SECONDS_BETWEEN_READINGS:
            self.read()

    def cards_of(self, devices: list[Json]) -> list[Json]:
        """An engine numbers its devices in its own way. Where one cannot be told from its twins, `device` is None."""
        described: dict[int, Json] = {}
        for device in devices:
            if device["uuid"]:
                matches = [card for card in self._last.values() if device["uuid"] in (card.uuid or "")]
            else:
                matches = [card for card in self._last.values() if card.name == device["name"]]
            for card in matches:
                described[card.index] = self._describe(card, device["device"] if len(matches) == 1 else None)
        return list(described.values())

    def _describe(self, card: Card, device: str | None) -> Json:
        before = self._first[card.index].error_counters
        counters = {name: [before.get(name, now), now] for name, now in card.error_counters.items()}
        return {
            "device": device,
            "index": card.index,
            "name": card.name,
            "uuid": card.uuid,
            "serial": card.serial,
            "temperature": card.temperature,
            "hottest": self._hottest.get(card.index),
            "error_counters": counters,
        }


def risen_counters(card: Json) -> dict[str, int]:
    return {name: now - before for name, (before, now) in card["error_counters"].items() if now > before}


def faults_of(cards: list[Json]) -> list[str]:
    """Corrected errors and PCIe replays lose no data, so they are shown but fail nothing."""
    return [
        f"{name} +{rise} on {card['device']}"
        for card in cards
        for name, rise in risen_counters(card).items()
        if card["device"] and "uncorrect" in name.lower()
    ]
