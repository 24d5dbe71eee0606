"""The step count: all that an idle tick touches."""

from collections.abc import Callable
from time import perf_counter

from stepscope.base.dynamo import never_compiled, outside_compiler
from stepscope.steps.meter import meter

# A step that no job reaches.
NEVER = 1 << 62


class StepCounter:
    __slots__ = ("count", "on_wake", "ticked_at", "wake_at")

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.count = 0
        self.ticked_at = 0.0
        self.wake_at: float = float("inf")
        self.on_wake: Callable[[], None] = lambda: None


counter = StepCounter()


@never_compiled
def tick() -> None:
    now = perf_counter()
    # With no call between these two lines, no other thread sees one without the other.
    counter.count += 1
    counter.ticked_at = now
    if meter.on:
        meter.record(counter.count, now)
    if counter.count >= counter.wake_at:
        outside_compiler(counter.on_wake)
