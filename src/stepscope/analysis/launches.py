"""By how much one side of a `diff` is slower, with all that the machine may have added or hidden.

Two launches of one program differ far more than the steps of either do. Several launches a side,
taken in turns, show by how much. Otherwise backward serves as a gauge of the machine's speed, since
the same graph is the same work: the machine's part lies between nothing and all that it shows.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
from msgspec import Struct

from stepscope.analysis import significance, thresholds
from stepscope.analysis.model.spans import Array

# Of a step. A shorter backward pass is no gauge.
_LEAST_GAUGE = 0.05


@dataclass
class Launch:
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


class Slower(Struct):
    """In percent of the time for the same work. Below 0 is faster."""

    measured: float
    # Less what a slower machine may have added.
    least: float
    # With the noise. None where that is unknown.
    low: float | None
    high: float | None


def slower_by(
    before: Sequence[Launch], after: Sequence[Launch], *, more_work: float, is_the_same_graph: bool
) -> Slower:
    """`more_work` is the factor by which a step of `after` does more."""
    old, new = (_series(side, "own_us") for side in (before, after))
    take_turns = _take_turns(before, after)
    raw = (significance.in_turns if take_turns else significance.difference)(old, new / more_work)
    if not raw.before or raw.noise is None:
        measured = 100 * raw.change / (raw.before or 1)
        return Slower(round(measured, 2), round(measured, 2), None, None)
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
    return Slower(*(round(100 * each, 2) for each in figures))


def _beyond_backward(before: Sequence[Launch], after: Sequence[Launch]) -> float:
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
    work = significance.in_turns(*(own[n] * on_a_core[n] / gauge[n] for n in (0, 1)))
    old, new = (own[n] * (1 - on_a_core[n]) for n in (0, 1))
    waits = significance.in_turns(old, new - doubt[1])
    # No more of the waiting can have gone than the quietest launch had.
    more_waiting_us = max(waits.change - (waits.noise or 0), -old.min())
    more_work_us = (work.change - (work.noise or 0)) * gauge[0].mean()
    return float((more_work_us + more_waiting_us) / own[0].mean())


def _series(side: Sequence[Launch], name: str) -> Array:
    return by_launch([getattr(launch, name) for launch in side])


def by_launch(values: Sequence[Array]) -> Array:
    """Gives a value for each launch, or else for each stretch of the only one."""
    return np.asarray(values[0] if len(values) == 1 else list(map(np.mean, values)), float)


def _take_turns(before: Sequence[Launch], after: Sequence[Launch]) -> bool:
    """Only then does a machine whose speed drifts slow both sides alike."""
    old, new = ([launch.started for launch in side] for side in (before, after))
    return min(len(old), len(new)) > 1 and max(old) > min(new) and max(new) > min(old)


def _allowing_for_the_machine(
    before: Sequence[Launch],
    after: Sequence[Launch],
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
    relative = significance.difference(own[0] / gauge[0], own[1] / gauge[1])
    its_noise = (
        (1 + adjusted) * (relative.noise or 0) / relative.after if factor == speed else noise
    )
    # The machine does not slow all parts of a step alike.
    uneven = thresholds.LAUNCH_SHARES + thresholds.LAUNCH_UNEVEN * abs(factor - 1) / max(factor, 1)
    low = min(measured, adjusted - its_noise - uneven)
    return min(measured, adjusted), low, max(measured + noise, adjusted + its_noise)
