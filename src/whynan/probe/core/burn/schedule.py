"""The schedule of a burn test and its tallies, for any engine. An engine is a list of `Check`s."""

from __future__ import annotations

import itertools
import time
from dataclasses import asdict, dataclass
from typing import Any, Callable

from ..base.errors import NotRun

# A check that went wrong is set up and run this often, to tell "always" from "sometimes".
CONFIRMING_RUNS = 8
# The second round shows whether a device that worked has stopped working.
FEWEST_ROUNDS = 2
_LONGEST_LOAD_SECONDS = 10.0
# Each bit as 0 and as 1, beside equal and beside opposite neighbours.
MEMORY_PATTERNS = (0x00000000, 0xFFFFFFFF, 0x55555555, 0xAAAAAAAA)


@dataclass(frozen=True)
class Mismatch:
    """How one result differs from its known answer. `index`, `got` and `expected` are of the first wrong value."""

    count: int
    total: int
    index: int
    got: str
    expected: str

    @classmethod
    def fleeting(cls, total: int) -> Mismatch:
        """The device's own comparison objected, and a second reading was right."""
        return cls(1, total, -1, "a value that changed between two readings", "the same value twice")


@dataclass(frozen=True)
class Setup:
    """A check with its inputs in place. Every attempt does the same work on the same values."""

    size: str
    attempt: Callable[[], Mismatch | None]


@dataclass(frozen=True)
class Check:
    """`kind` is memory, compute, load or link. A device may lack an `optional` check or a dtype but float32, and pass.

    `set_up` and the attempts raise NotRun for a want that is no fault.
    """

    kind: str
    name: str
    devices: tuple[str, ...]
    set_up: Callable[[], Setup]
    dtype: str | None = None
    optional: bool = False
    # Other ranks run it too, so it runs exactly this often, once, whatever it shows.
    runs_in_step: int = 0


@dataclass
class Tally:
    kind: str
    name: str
    devices: tuple[str, ...]
    dtype: str | None
    optional: bool
    size: str | None = None
    runs: int = 0
    wrong: int = 0
    first_wrong: Mismatch | None = None
    first_wrong_seconds: float | None = None
    wrong_alike: bool = True
    not_run: str | None = None
    error: str | None = None

    def record(self, mismatch: Mismatch | None, seconds: float) -> None:
        self.runs += 1
        self.not_run = None
        if mismatch is None:
            return
        self.wrong += 1
        if self.first_wrong is None:
            self.first_wrong, self.first_wrong_seconds = mismatch, round(seconds, 1)
        # Not by value: the last bits of a wrong result may vary as those of a right one do.
        self.wrong_alike &= (mismatch.count, mismatch.index) == (self.first_wrong.count, self.first_wrong.index)


class Burn:
    def __init__(
        self, checks: list[Check], environment: dict[str, Any], publish: Callable[[dict[str, Any]], None]
    ) -> None:
        self._checks, self._environment, self._publish = checks, environment, publish
        self._tallies = [
            Tally(each.kind, each.name, each.devices, each.dtype, each.optional or each.dtype not in (None, "float32"))
            for each in checks
        ]
        self._started = time.monotonic()

    def run(self, seconds: float) -> dict[str, Any]:
        """The state is published before each turn, so that a hang or a crash loses nothing earlier."""
        loads = sum(check.kind == "load" for check in self._checks)
        load_seconds = min(_LONGEST_LOAD_SECONDS, seconds / (2 * FEWEST_ROUNDS * max(loads, 1)))
        for turn in itertools.count():
            rounds, number = divmod(turn, len(self._checks))
            check, tally = self._checks[number], self._tallies[number]
            if rounds >= FEWEST_ROUNDS and (self._elapsed >= seconds or not any(t.runs for t in self._tallies)):
                break
            if (rounds >= FEWEST_ROUNDS and not tally.runs) or (rounds and check.runs_in_step):
                continue
            self._publish(self._state(number))
            self._take_turn(check, tally, load_seconds if check.kind == "load" else 0.0)
            while tally.wrong and tally.runs < CONFIRMING_RUNS and not (tally.error or tally.not_run):
                self._publish(self._state(number))
                self._take_turn(check, tally, 0.0)
            if tally.error:
                break
        return self._state(None)

    @property
    def _elapsed(self) -> float:
        return time.monotonic() - self._started

    def _take_turn(self, check: Check, tally: Tally, seconds: float) -> None:
        try:
            setup = check.set_up()
            tally.size, until = setup.size, self._elapsed + seconds
            while True:
                mismatch = setup.attempt()
                tally.record(mismatch, self._elapsed)
                # After a wrong result the inputs may be damaged too, so they are not used again.
                if tally.runs >= check.runs_in_step if check.runs_in_step else mismatch or self._elapsed >= until:
                    return
        except NotRun as reason:
            tally.not_run = str(reason)
        except Exception as error:  # each backend has its own ways to say that it lacks a kernel, or has died
            said = f"{type(error).__name__}: {error}".splitlines()[0][:200]
            if is_out_of_memory(error):
                tally.not_run = "out of memory"
            elif tally.runs:
                tally.error = said
            else:
                tally.not_run = said

    def _state(self, current: int | None) -> dict[str, Any]:
        return {
            "environment": self._environment,
            "seconds": round(self._elapsed, 1),
            "current": current,
            "checks": [asdict(tally) for tally in self._tallies],
        }


def is_out_of_memory(error: Exception) -> bool:
    signs = ("memoryerror", "out of memory", "alloc_failed", "allocate memory")
    return any(sign in f"{type(error).__name__} {error}".lower() for sign in signs)


def in_mebibytes(size: int) -> str:
    return f"{size >> 20:,} MiB"


def as_word(value: int) -> str:
    return f"0x{value & 0xFFFFFFFF:08x}"
