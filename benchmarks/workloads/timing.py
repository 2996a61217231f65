"""A workload takes its steps in turns, when the benchmark says so. Its first argument is the way to run."""

import json
import os
import resource
import sys
import time

WAY = sys.argv[1]
DEVICE = os.environ.get("BENCHMARK_DEVICE", "cpu")
_SECONDS_A_TURN = 0.15


def _cuda():
    return sys.modules["torch"].cuda if DEVICE == "cuda" and "torch" in sys.modules else None


def peak():
    if _cuda():
        return _cuda().max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


class Turns:
    def __init__(self):
        self._steps = self._steps_in_turn = 0
        self._began = None

    def goes_on(self):
        """Call it before each step."""
        if self._began is not None:
            self._steps, self._steps_in_turn = self._steps + 1, self._steps_in_turn + 1
            if time.perf_counter() - self._began < _SECONDS_A_TURN * (3 if _cuda() else 1):
                return True
            if _cuda():
                _cuda().synchronize()
            seconds = time.perf_counter() - self._began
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
