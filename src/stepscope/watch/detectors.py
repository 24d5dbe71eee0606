"""Pure detectors: numbers in, and a sentence out while something is wrong."""

from collections import deque
from math import exp, log
from statistics import median

from stepscope.base.units import duration_us, size

_JUDGED = 10
_FEWEST_KNOWN = 20
_MOST_KNOWN = 256
_BLOCK = 100
_LASTING = 3


class Slowdown:
    """Nine of the last ten steps are clearly slow, and their median is near the factor or past it.

    A pause for an evaluation or a checkpoint is one long step, and so never adds up to that.
    """

    def __init__(self, factor: float) -> None:
        self._factor = factor
        self._known: deque[float] = deque(maxlen=_MOST_KNOWN)
        self._judged: deque[float] = deque()
        self._slow = self._until_refresh = 0
        self._usual = 0.0
        self._slow_above = self._median_above = float("inf")

    def observe(self, wall_us: float) -> str | None:
        judged = self._judged
        judged.append(wall_us)
        self._slow += wall_us > self._slow_above
        if len(judged) <= _JUDGED:
            return None
        oldest = judged.popleft()
        self._slow -= oldest > self._slow_above
        if self._slow >= _JUDGED - 1 and (now := median(judged)) >= self._median_above:
            return (
                f"steps take {duration_us(now)}, {now / self._usual:.2f} times the usual "
                f"{duration_us(self._usual)}"
            )
        self._known.append(oldest)
        self._until_refresh -= 1
        if self._until_refresh <= 0 and len(self._known) >= _FEWEST_KNOWN:
            self._refresh()
        return None

    def _refresh(self) -> None:
        known = sorted(self._known)
        low, self._usual, high = (max(known[len(known) * n // 4], 1) for n in (1, 2, 3))
        # In logarithms, as the quartiles of a normal distribution would give it.
        spread, factor = log(high / low) / 1.349, log(self._factor)
        # A slowdown of just the factor measures below it half the time, so the bar is lower.
        slack = min(max(0.2 * factor, 1.5 * spread), factor / 2)
        self._slow_above = self._usual * exp(max(0.45 * factor, 1.5 * spread))
        self._median_above = self._usual * exp(factor - slack)
        self._slow = sum(wall > self._slow_above for wall in self._judged)
        self._until_refresh = len(known) // 4


class Drift:
    """Three blocks of a hundred steps in a row are slower than the best three ever were."""

    def __init__(self, factor: float) -> None:
        self._factor = factor
        self._block: list[float] = []
        self._medians: deque[float] = deque(maxlen=_LASTING)
        self._best = float("inf")
        self._verdict: str | None = None

    def observe(self, wall_us: float) -> str | None:
        self._block.append(wall_us)
        if len(self._block) == _BLOCK:
            self._medians.append(max(median(self._block), 1))
            self._block.clear()
            if len(self._medians) == _LASTING:
                self._judge()
        return self._verdict

    def _judge(self) -> None:
        self._best = min(self._best, max(self._medians))
        now = min(self._medians)
        self._verdict = None
        if now >= self._factor * self._best:
            self._verdict = (
                f"steps have drifted to {duration_us(now)}, {now / self._best:.2f} times the "
                f"earlier {duration_us(self._best)}"
            )


class Growth:
    """The floor of memory in use has risen by the factor, and not in one or two jumps."""

    def __init__(self, factor: float, what: str) -> None:
        self._factor, self._what = factor, what
        self._recent: deque[int] = deque(maxlen=_LASTING)
        self._lowest = self._level = float("inf")
        self._rises = 0

    def observe(self, used: int) -> str | None:
        self._recent.append(used)
        floor = min(self._recent)
        if len(self._recent) < _LASTING or not floor:
            return None
        if floor < self._lowest:
            self._lowest, self._level, self._rises = floor, floor, 0
        if floor - self._level >= (self._factor - 1) * self._lowest / 8:
            self._level, self._rises = floor, self._rises + 1
        if self._rises < _LASTING or floor < self._factor * self._lowest:
            return None
        return f"{self._what} memory has grown from {size(self._lowest)} to {size(floor)}"
