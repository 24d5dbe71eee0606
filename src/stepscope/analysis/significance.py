"""The one statistical test, and the interval of a share.

Real noise comes in spells, so both work on the means of a few long stretches, and allow for what
neighbouring stretches still have in common.
"""

from collections.abc import Sequence
from functools import lru_cache
from math import cos, pi, sin, sqrt, tan
from typing import NamedTuple

import numpy as np

from stepscope.analysis.model.spans import Array
from stepscope.analysis.thresholds import CORRELATION, FALSE_ALARMS, MISSES, STRETCHES

Values = Sequence[float] | Array
_MOST_FREEDOM = 60
# Of a sample. A small row's blocks differ widely, but one burst does not make it a large one.
_LEAST_WORTH = 0.25


class Difference(NamedTuple):
    before: float
    after: float
    # Half of the interval around the change. None if there are too few values to tell.
    noise: float | None

    @property
    def change(self) -> float:
        return self.after - self.before

    @property
    def is_real(self) -> bool:
        return self.noise is not None and abs(self.change) > self.noise


def difference(
    before: Values, after: Values, *, tries: int = 1, rate: float = FALSE_ALARMS
) -> Difference:
    """Compares two series, each in the order of time.

    `tries` counts all the rows, ranks and cut points among which this one was picked, so that the
    rate holds for them together.
    """
    variance, freedom = _variance(before, after)
    noise = student(rate / tries, freedom) * sqrt(variance) if freedom > 0 else None
    return Difference(float(np.mean(before)), float(np.mean(after)), noise)


def in_turns(before: Array, after: Array) -> Difference:
    """For several values a side that were taken in turns, so that both have the same spells."""
    squares = sum(float(len(side) * side.var()) for side in (before, after))
    freedom = len(before) + len(after) - 2
    error = sqrt(squares / freedom * (1 / len(before) + 1 / len(after)))
    return Difference(
        float(before.mean()), float(after.mean()), student(FALSE_ALARMS, freedom) * error
    )


def sampled_noise(before: Values, after: Values, variance: float, tries: int) -> float:
    """For shares of samples, whose change has this `variance` by chance alone."""
    variance = max(variance, _variance(before, after)[0])
    return student(FALSE_ALARMS / tries, _MOST_FREEDOM) * sqrt(variance)


def listed_noise(variance: float) -> float:
    """For a line of a table, which claims nothing."""
    return student(MISSES, _MOST_FREEDOM) * sqrt(variance)


def _variance(before: Values, after: Values) -> tuple[float, int]:
    """Of the change, with its degrees of freedom. It is pooled, so a side may have one value."""
    sides = [stretches(before), stretches(after)]
    if len(sides[0]) + len(sides[1]) < 3 or not all(map(len, sides)):
        return 0, 0
    pooled, freedom = _spread(sides)
    return pooled * (1 / len(sides[0]) + 1 / len(sides[1])), freedom


def above_zero(values: Values, *, tries: int = 1) -> bool:
    """Tests differences that come in pairs, such as those of two ranks in the same steps."""
    if len(means := stretches(values)) < 2:
        return False
    variance, freedom = _spread([means])
    return bool(means.mean() > student(FALSE_ALARMS / tries, freedom) * sqrt(variance / len(means)))


def share_interval(share: float, count: float, by_block: Values = ()) -> tuple[float, float]:
    """Gives Wilson's interval. Where blocks differ more than chance, the samples count for less."""
    if count <= 0:
        return 0, 1
    share, means = min(max(share, 0), 1), stretches(by_block)
    by_chance = share * (1 - share) / count
    if len(means) > 2 and (plain := means.var(ddof=1) / len(means)) > by_chance:
        # Only what is beyond chance can come in spells.
        beyond = (1 - by_chance / plain) * _spread([means])[0] / len(means)
        count *= max(float(by_chance / (by_chance + beyond)), _LEAST_WORTH)
    square = listed_noise(1) ** 2 / count
    half = sqrt(square * share * (1 - share) + square**2 / 4)
    low, high = ((share + square / 2 + sign * half) / (1 + square) for sign in (-1, 1))
    return min(max(low, 0), share), max(min(high, 1), share)


def stretches(values: Values) -> Array:
    array = np.asarray(values, float)
    if len(array) <= STRETCHES:
        return array
    return np.array([part.mean() for part in np.array_split(array, STRETCHES)])


def _spread(series: list[Array]) -> tuple[float, int]:
    """Gives their pooled variance and its degrees of freedom, as if the values were independent.

    Where each follows the one before, the variance is larger and the freedom less (Bartlett).
    """
    residuals, count = [each - each.mean() for each in series], max(map(len, series))
    freedom = sum(len(each) - 1 for each in series)
    squares = sum(float(each @ each) for each in residuals)
    measured = sum(float(each[1:] @ each[:-1]) for each in residuals) / (squares or 1)
    # In a short series that is too low, by the bias of Marriott and Pope.
    alike = float(np.clip(measured + (1 + 3 * max(measured, 0)) / count, *CORRELATION))
    left = round(freedom * (1 - alike**2) / (1 + alike**2))
    return squares / freedom * (1 + alike) / (1 - alike), max(left, 1)


@lru_cache(256)
def student(rate: float, freedom: int) -> float:
    """Gives the size that Student's t passes with this chance, on either side."""
    freedom, low, high = min(freedom, _MOST_FREEDOM), 0.0, pi / 2
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (middle, high) if _within(middle, freedom) < 1 - rate else (low, middle)
    return sqrt(freedom) * tan(high)


def _within(angle: float, freedom: int) -> float:
    """Sums the finite series of Abramowitz and Stegun, 26.7.3 and 26.7.4."""
    is_odd = freedom % 2 == 1
    term, total = cos(angle) if is_odd else 1.0, 0.0
    for power in range(int(is_odd), freedom - 1, 2):
        total += term
        term *= cos(angle) ** 2 * (power + 1) / (power + 2)
    return 2 / pi * (angle + sin(angle) * total) if is_odd else sin(angle) * total
