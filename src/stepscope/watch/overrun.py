"""Where a step that runs too long spends its time."""

from collections import defaultdict
from time import perf_counter

from stepscope.store.step_log import Place
from stepscope.watch.frames import stack_of

_MOST_STACKS = 500
_MOST_PLACES = 5
_INNERMOST = 30


class Overrun:
    def __init__(self, step: int) -> None:
        self.step = step
        self._began = self._sampled_at = perf_counter()
        self._seconds: dict[tuple[str, ...], float] = defaultdict(float)

    def sample(self, thread: int) -> float:
        """Returns how long to wait for the next: longer as the step drags on."""
        stack, now = stack_of(thread)[-_INNERMOST:], perf_counter()
        if stack in self._seconds or len(self._seconds) < _MOST_STACKS:
            self._seconds[stack] += max(now - self._sampled_at, 1e-3)
        self._sampled_at = now
        return min(max((now - self._began) / 50, 0.01), 0.5)

    def places(self) -> list[Place]:
        total = sum(self._seconds.values())
        top = sorted(self._seconds.items(), key=lambda item: -item[1])[:_MOST_PLACES]
        return [Place(share=round(time / total, 3), frames=list(stack)) for stack, time in top]
