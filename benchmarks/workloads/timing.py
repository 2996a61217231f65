"""A workload takes its steps in turns, when the benchmark says so. Its first argument is the way to run."""

import json
import resource
import sys
import time

WAY = sys.argv[1]
_SECONDS_A_TURN = 0.15


def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


class Turns:
    def __init__(self):
        self._steps = self._steps_in_turn = 0
        self._began = None

    def goes_on(self):
        """Call it before each step."""
        if self._began is not None:
            self._steps, self._steps_in_turn = self._steps + 1, self._steps_in_turn + 1
            seconds = time.perf_counter() - self._began
            if seconds < _SECONDS_A_TURN:
                return True
            print(
                json.dumps({"seconds": seconds / self._steps_in_turn, "steps": self._steps, "peak": peak()}), flush=True
            )
        goes_on = bool(sys.stdin.readline())
        self._began, self._steps_in_turn = time.perf_counter(), 0
        return goes_on


def run(step):
    turns = Turns()
    while turns.goes_on():
        step()
