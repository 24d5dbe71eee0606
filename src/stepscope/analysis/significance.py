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
from stepscope.analysis.thresholds import FALSE_ALARMS, MISSES, STRETCHES

Values = Sequence[float] | Array
_MOST_CORRELATION = 0.6
_MOST_FREEDOM = 60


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
    if (freedom := len(sides[0]) + len(sides[1]) - 2) < 1 or not all(map(len, sides)):
        return 0, 0
    pooled = _squares([side - side.mean() for side in sides]) / freedom
    return pooled * (1 / len(sides[0]) + 1 / len(sides[1])), freedom


def above_zero(values: Values, *, tries: int = 1) -> bool:
    """Tests differences that come in pairs, such as those of two ranks in the same steps."""
    if len(means := stretches(values)) < 2:
        return False
    variance = _squares([means - means.mean()]) / (len(means) - 1) / len(means)
    return bool(means.mean() > student(FALSE_ALARMS / tries, len(means) - 1) * sqrt(variance))


def share_interval(share: float, count: float, by_block: Values = ()) -> tuple[float, float]:
    """Gives Wilson's interval. Where blocks differ more than chance, the samples count for less."""
    share = min(max(share, 0), 1)
    if len(means := stretches(by_block)) > 2:
        variance = _squares([means - means.mean()]) / (len(means) - 1) / len(means)
        count = min(count, share * (1 - share) / variance) if variance and 0 < share < 1 else count
    if count <= 0:
        return 0, 1
    square = student(MISSES, _MOST_FREEDOM) ** 2 / count
    half = sqrt(square * share * (1 - share) + square**2 / 4)
    low, high = ((share + square / 2 + sign * half) / (1 + square) for sign in (-1, 1))
    return min(max(low, 0), share), max(min(high, 1), share)


def stretches(values: Values) -> Array:
    array = np.asarray(values, float)
    if len(array) <= STRETCHES:
        return array
    return np.array([part.mean() for part in np.array_split(array, STRETCHES)])


def _squares(residuals: list[Array]) -> float:
    """Their sum, enlarged as a series needs in which each value follows the one before."""
    squares = sum(float(each @ each) for each in residuals)
    products = sum(float(each[1:] @ each[:-1]) for each in residuals)
    correlation = min(max(products / (squares or 1), 0), _MOST_CORRELATION)
    return squares * (1 + correlation) / (1 - correlation)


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
