"""The cost of one start and stop, beside Lightning's SimpleProfiler."""

import statistics
import time

from common import print_machine, print_table
from lightning.pytorch.profilers import SimpleProfiler

from stepscope import Profiler, Timers

PAIRS, ROUNDS = 200_000, 31


def actions(profiler):
    for _ in range(PAIRS):
        profiler.start("forward")
        profiler.stop("forward")


def by_name(timers):
    for _ in range(PAIRS):
        timers("forward").start()
        timers("forward").stop()


def held(timer):
    for _ in range(PAIRS):
        timer.start()
        timer.stop()


CASES = {
    "Lightning's `SimpleProfiler`": lambda: actions(SimpleProfiler()),
    "`Profiler`": lambda: actions(Profiler()),
    "`timers(name).start()`, `.stop()`": lambda: by_name(Timers()),
    "a timer kept in a variable": lambda: held(Timers()("forward")),
}
times = {name: [] for name in CASES}
for _ in range(ROUNDS):
    for name, case in CASES.items():
        began = time.perf_counter()
        case()
        times[name].append((time.perf_counter() - began) / PAIRS)
peer = next(iter(times.values()))
print_machine()
print_table(
    ("A start and a stop", "ns", "ratio to the peer"),
    [
        (
            name,
            f"{statistics.median(ours) * 1e9:.0f}",
            f"{statistics.median(a / b for a, b in zip(ours, peer, strict=True)):.2f}",
        )
        for name, ours in times.items()
    ],
)
