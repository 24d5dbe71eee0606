"""The one statistical test, and the interval of a share.

Real noise comes in bursts, so both work on the means of a few long stretches, and allow for what
neighbouring stretches still have in common.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import cos, pi, sin, sqrt, tan
from statistics import fmean
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from stepscope.analysis import thresholds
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
    """Compares values that were taken in turns, so that both sides met the same machine."""
    squares = sum(float(len(side) * side.var()) for side in (before, after))
    freedom = len(before) + len(after) - 2
    error = sqrt(squares / freedom * (1 / len(before) + 1 / len(after)))
    return Difference(
        float(before.mean()), float(after.mean()), student(FALSE_ALARMS, freedom) * error
    )


def sampled_noise(before: Values, after: Values, variance: float, tries: int) -> float:
    """Returns the noise of a share of samples, whose change has this `variance` by chance alone."""
    variance = max(variance, _variance(before, after)[0])
    return student(FALSE_ALARMS / tries, _MOST_FREEDOM) * sqrt(variance)


def listed_noise(variance: float) -> float:
    """Returns the noise for a line of a table, which claims nothing."""
    return student(MISSES, _MOST_FREEDOM) * sqrt(variance)


def _variance(before: Values, after: Values) -> tuple[float, int]:
    """Returns the variance of the change, with its degrees of freedom.

    It is pooled, so a side may have one value.
    """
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
        # Only what is beyond chance can come in bursts.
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


# By how much one side of a `diff` is slower, with all that the machine may have added or hidden.
#
# Two launches of one program differ far more than the steps of either do. Several launches a side,
# taken in turns, show by how much. Otherwise backward serves as a gauge of the machine's speed,
# since the same graph is the same work: the machine's part lies between nothing and all that it
# shows.


# Of a step. A shorter backward pass is no gauge.
_LEAST_GAUGE = 0.05


@dataclass
class LaunchTimes:
    # In the order of time: a step without its wait for a core, and its backward pass on a core.
    own_us: Array
    gauge_us: Array
    # Of a step: the part that is spent on a core, and the wait for one.
    on_a_core: float = 1
    no_core_us: float = 0
    # The load may have added this much more, through what the thread waits for.
    doubt_us: float = 0
    # Of a step on a device: the part in which that surely works.
    busy: float | None = None
    started: float = 0


class SlowdownEstimate(Struct):
    """In percent of the time for the same work. Below 0 is faster."""

    measured: float
    # Less what a slower machine may have added.
    least: float
    # With the noise. None where that is unknown.
    low: float | None
    high: float | None


def slower_by(
    before: Sequence[LaunchTimes],
    after: Sequence[LaunchTimes],
    *,
    more_work: float,
    is_the_same_graph: bool,
) -> SlowdownEstimate:
    """Estimates how much slower `after` is.

    `more_work` is the factor by which a step of `after` does more.
    """
    old, new = (_series(side, "own_us") for side in (before, after))
    take_turns = _take_turns(before, after)
    raw = (in_turns if take_turns else difference)(old, new / more_work)
    if not raw.before or raw.noise is None:
        measured = 100 * raw.change / (raw.before or 1)
        return SlowdownEstimate(round(measured, 2), round(measured, 2), None, None)
    measured, noise = raw.change / raw.before, raw.noise / raw.before
    doubts = [fmean(each.doubt_us for each in side) / raw.before for side in (before, after)]
    least, low, high = measured, measured - noise, measured + noise
    if not take_turns:
        least, low, high = _allowing_for_the_machine(
            before, after, measured, noise, is_the_same_graph
        )
    low = max(low - doubts[1], -1)
    if take_turns and is_the_same_graph:
        low = max(low, min(measured, _beyond_backward(before, after)))
    figures = measured, least, low, high + doubts[0]
    return SlowdownEstimate(*(round(100 * each, 2) for each in figures))


def _beyond_backward(before: Sequence[LaunchTimes], after: Sequence[LaunchTimes]) -> float:
    """Gives the least by which a step grew against its backward pass, which a machine slows too.

    Load adds to the time off a core in bursts, so that is judged apart from the time on one.
    """
    own, gauge, on_a_core, doubt = (
        [_series(side, name) for side in (before, after)]
        for name in ("own_us", "gauge_us", "on_a_core", "doubt_us")
    )
    has_a_gauge = all((g > _LEAST_GAUGE * o).all() for g, o in zip(gauge, own, strict=True))
    if not has_a_gauge or any(each.busy is not None for each in (*before, *after)):
        return -1
    work = in_turns(*(own[n] * on_a_core[n] / gauge[n] for n in (0, 1)))
    old, new = (own[n] * (1 - on_a_core[n]) for n in (0, 1))
    waits = in_turns(old, new - doubt[1])
    # No more of the waiting can have gone than the quietest launch had.
    more_waiting_us = max(waits.change - (waits.noise or 0), -old.min())
    more_work_us = (work.change - (work.noise or 0)) * gauge[0].mean()
    return float((more_work_us + more_waiting_us) / own[0].mean())


def _series(side: Sequence[LaunchTimes], name: str) -> Array:
    return by_launch([getattr(launch, name) for launch in side])


def by_launch(values: Sequence[Array]) -> Array:
    """Gives a value for each launch, or else for each stretch of the only one."""
    return np.asarray(values[0] if len(values) == 1 else list(map(np.mean, values)), float)


def _take_turns(before: Sequence[LaunchTimes], after: Sequence[LaunchTimes]) -> bool:
    # Only then does a machine whose speed drifts slow both sides alike.
    old, new = ([launch.started for launch in side] for side in (before, after))
    return min(len(old), len(new)) > 1 and max(old) > min(new) and max(new) > min(old)


def _allowing_for_the_machine(
    before: Sequence[LaunchTimes],
    after: Sequence[LaunchTimes],
    measured: float,
    noise: float,
    is_the_same_graph: bool,
) -> tuple[float, float, float]:
    own, gauge = (
        [_series(side, name) for side in (before, after)] for name in ("own_us", "gauge_us")
    )
    busy = [launch.busy for launch in (*before, *after) if launch.busy is not None]
    has_a_gauge = all((g > _LEAST_GAUGE * o).all() for g, o in zip(gauge, own, strict=True))
    if busy or (has_a_gauge and not is_the_same_graph):
        on_the_device = fmean(busy or [0])
        chance = thresholds.LAUNCH_DEVICE * on_the_device + thresholds.LAUNCH_HOST * (
            1 - on_the_device
        )
        return measured, measured - noise - chance, measured + noise
    if not has_a_gauge:
        return measured, measured - noise, measured + noise
    speed = float(gauge[1].mean() / gauge[0].mean())
    factor = min(max(speed, 1 / thresholds.LARGEST_SWING), thresholds.LARGEST_SWING)
    on_a_core = fmean(launch.on_a_core for launch in before)
    adjusted = (1 + measured) / (1 + on_a_core * (factor - 1)) - 1
    relative = difference(own[0] / gauge[0], own[1] / gauge[1])
    its_noise = (
        (1 + adjusted) * (relative.noise or 0) / relative.after if factor == speed else noise
    )
    # The machine does not slow all parts of a step alike.
    uneven = thresholds.LAUNCH_SHARES + thresholds.LAUNCH_UNEVEN * abs(factor - 1) / max(factor, 1)
    low = min(measured, adjusted - its_noise - uneven)
    return min(measured, adjusted), low, max(measured + noise, adjusted + its_noise)
