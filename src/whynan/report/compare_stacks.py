"""Compare the software and the cards of two runs."""

from whynan.base.schema import Json


def cards_of(environment: Json) -> list[Json]:
    return list(environment.get("devices") or [])


def differences(one: Json, other: Json) -> list[Json]:
    first, second = _flat(one), _flat(other)
    return [
        {"name": name, "values": [first.get(name), second.get(name)]}
        for name in {**first, **second}
        if first.get(name) != second.get(name)
    ]


def _flat(environment: Json) -> dict[str, str]:
    names = ", ".join(str(card["name"]) for card in cards_of(environment))
    return {**environment.get("software", {}), "device": names or "cpu"}
