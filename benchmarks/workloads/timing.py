"""Shared by the workloads, which take the way to run as their first argument."""

import json
import resource
import statistics
import sys
import time

IS_PEER = sys.argv[1] == "peer"
_WARM_UP = 5


def report(ends):
    """`ends` holds the time at which each step ended. The median step stands for the run."""
    durations = [later - earlier for earlier, later in zip(ends[_WARM_UP:], ends[_WARM_UP + 1 :])]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(json.dumps({"seconds": statistics.median(durations), "peak": peak, "steps": len(ends)}))


def run(step, steps=60):
    ends = []
    for _ in range(steps):
        step()
        ends.append(time.perf_counter())
    report(ends)
