"""Lasting changes of the step time."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import sqrt
from statistics import fmean, median, stdev
from typing import Literal, NamedTuple

import numpy as np
from msgspec import Struct
from numpy.lib.stride_tricks import sliding_window_view

from stepscope.analysis import significance, thresholds
from stepscope.analysis.model.spans import Array
from stepscope.analysis.read.step_log import StepTable
from stepscope.analysis.thresholds import (
    CAUSE,
    MISSES,
    PACE_FACTOR,
    PACE_S,
    PACE_STEPS,
    SHORTEST_PACE_S,
    UNEVEN_SWING,
)
from stepscope.classify import Place
from stepscope.store.job_facts import Work
from stepscope.store.run_log import Period, RunLog, quantile_us
from stepscope.store.step_log import are_long

# How much a step does, and whether a slower step does more.


Verdict = Literal["more_calls", "larger_shapes", "same"]
# In standard errors. The second is wide because it rests on a handful of counts.
_CLEAR_ORDER, _ERRORS = 1.95, 3
_FEWEST_IN_A_DRIFT = 4


class Throughput(Struct):
    """Of one rank. Tokens are None where the batch does not show them."""

    samples_per_step: float
    tokens_per_step: float | None
    samples_per_s: float
    tokens_per_s: float | None
    # Only some steps are counted. Where batches vary, the figures may be off by this much.
    noise_pct: float = 0
    # The time for one step that the rates rest on. It includes rollouts and other pauses.
    step_us: float = 0


class WorkChange(NamedTuple):
    quick: list[Work]
    slow: list[Work]

    def counts(self, name: str) -> tuple[list[int], list[int]]:
        quick, slow = ([getattr(work, name) for work in side] for side in self)
        return quick, slow

    def medians(self, name: str) -> tuple[float, float]:
        quick, slow = self.counts(name)
        return median(quick), median(slow)

    def has_grown(self, name: str) -> bool:
        """Tells whether the slow steps have more of that count.

        Where steps differ from one another anyway, the slow ones must exceed nearly all.
        """
        quick, slow = self.counts(name)
        usual, high = median(quick), sorted(quick)[int(0.9 * len(quick))]
        return (
            usual > 0
            and median(slow) > max(thresholds.MORE_WORK * usual, high)
            and _is_no_chance(quick, slow)
        )

    @property
    def verdict(self) -> Verdict | None:
        if self.has_grown("nodes"):
            return "more_calls"
        if any(map(self.has_grown, ("elements", "samples", "tokens"))):
            return "larger_shapes"
        sizes = [work.elements for work in (*self.quick, *self.slow)]
        return "same" if 0 < max(sizes) <= thresholds.SAME_WORK * min(sizes) else None


def _is_no_chance(quick: list[int], slow: list[int]) -> bool:
    """Counts that vary must rise throughout, or pass Mann and Whitney's test."""
    both, pairs = quick + slow, len(quick) * len(slow)
    if not _varies(quick) and not _varies(slow):
        return True
    if len(both) >= _FEWEST_IN_A_DRIFT and both == sorted(both):
        return True
    larger = sum((new > old) + (new == old) / 2 for old in quick for new in slow)
    return larger - pairs / 2 >= _CLEAR_ORDER * sqrt(pairs * (len(both) + 1) / 12)


def _varies(counts: list[int]) -> bool:
    middle = median(counts)
    return median(abs(count - middle) for count in counts) > (thresholds.SAME_WORK - 1) * middle


def counted_work(log: RunLog, first_step: float, end_step: float) -> list[Work]:
    works = dict.fromkeys([log.header.first_work, *(period.work for period in log.periods)])
    return [work for work in works if work and first_step <= work.step < end_step]


def throughput(works: list[Work], step_us: float | None) -> Throughput | None:
    if not (works := [work for work in works if work.samples]) or not step_us:
        return None
    # A step that also draws an evaluation's batches, or those of later steps, is no usual one.
    usual = [w for w in works if w.samples <= 3 * median(each.samples for each in works)]
    samples, tokens = fmean(w.samples for w in usual), fmean(w.tokens for w in usual)
    sizes = [work.tokens if tokens else work.samples for work in usual]
    error = stdev(sizes) / sqrt(len(sizes)) / fmean(sizes) if len(sizes) > 1 else 0
    return Throughput(
        round(samples, 1),
        round(tokens, 1) or None,
        round(samples / step_us * 1e6, 2),
        round(tokens / step_us * 1e6, 2) or None,
        round(100 * _ERRORS * error, 1),
        round(step_us, 1),
    )


PHASES = ("data_loading", "backward", "optimizer", "forward", "other")
# The split between the last two is only an estimate, so both count as forward.
_COLUMNS = ("data_us", "backward_us", "optimizer_us", "forward_us", "loop_us")
_SHORTEST_EPISODE_S = 3.0
_WARM_UP_STEPS = 3
_MOST_BLOCKS = 1500
_SMOOTHED_OVER = 5
_GRADUAL, _CLEAR_ERRORS = 0.6, 5
# With less beside it, nothing shows how the machine's own speed has changed.
_LEAST_REST = 0.01


class StepTimeChange(Struct):
    step: int
    time: float
    before_us: float
    after_us: float
    phase: str
    # The step from which the next pace holds, if there is one.
    until_step: int | None = None
    until: float | None = None
    # Of the function whose time changed most, and the rank on which it did.
    where: list[Place] = []
    rank: int | None = None
    # False where the step log no longer reaches back, and a period's start is given.
    exact: bool = True
    # Of a drift: the step from which `after_us` was measured.
    gradual_until_step: int | None = None
    # On a device, where it can be told: "host", "device_work", "device_speed" or "communication".
    cause: str | None = None
    # What the slower steps' graph and batches show: "more_calls", "larger_shapes" or "same".
    work: str | None = None
    # No phase stands out, so a slower machine would look the same.
    in_every_phase: bool = False
    # Half of the interval around the change.
    noise_us: float = 0
    # The two paces are those of different optimizers, as in a sweep.
    new_optimizer: bool = False


@dataclass
class Blocks:
    """Holds stretches of steps, each with its first step, its start, and its typical times."""

    step: Array
    time: Array
    steps: Array
    wall_us: Array
    # A column for each of PHASES.
    phases_us: Array
    exact: Array


def blocks_of(table: StepTable | None, periods: Sequence[Period]) -> Blocks | None:
    """Takes them from the step log as far back as it reaches, and before that from the periods."""
    rows = []
    first_logged = table.step[0] if table is not None else np.inf
    for period in periods:
        if period.ordinary_steps and period.first_step + period.steps <= first_logged:
            usual_us = quantile_us([period.histogram], 0.5 * period.ordinary_steps / period.steps)
            means = [period.ordinary_us.get(name, 0) / period.ordinary_steps for name in _COLUMNS]
            rows.append([period.first_step, period.start, period.steps, usual_us or 1, 0, *means])
    if table is not None:
        kept = np.flatnonzero(~table.profiled)[_WARM_UP_STEPS:]
        kept = kept[~are_long(table["wall_us"][kept])]
        size = max(-(-len(kept) // _MOST_BLOCKS), 1)
        blocks = kept[: len(kept) // size * size].reshape(-1, size)
        first = blocks[:, 0]
        wall_us, *times = (
            np.median(table[name][blocks], axis=1) for name in ("wall_us", *_COLUMNS)
        )
        starts, ones = table.ended[first] - table["wall_us"][first] / 1e6, np.ones(len(first))
        rows += np.column_stack(
            (table.step[first], starts, size * ones, wall_us, ones, *times)
        ).tolist()
    if not rows:
        return None
    step, time, steps, wall_us, exact, *times = np.array(rows).T
    other = np.maximum(wall_us - sum(times), 0)
    return Blocks(
        step,
        time,
        steps,
        np.maximum(wall_us, 1),
        np.column_stack((*times[:3], times[3] + times[4], other)),
        exact,
    )


def changes_in(
    blocks: Blocks,
    table: StepTable | None,
    new_optimizers: Sequence[int] = (),
    *,
    lacks_the_device: bool = False,
) -> list[StepTimeChange]:
    bounds = _lasting(blocks, _segments(np.log(blocks.wall_us), blocks.steps))
    first_pace_s = (blocks.steps * blocks.wall_us)[: bounds[1]].sum() / 1e6
    if lacks_the_device and len(bounds) > 2 and first_pace_s < PACE_S:
        del bounds[0]  # The host is quick only until the device's queue has filled.
    found: list[StepTimeChange] = []
    inner = zip(bounds, bounds[1:], bounds[2:], _drifts(blocks, bounds), strict=False)
    for start, middle, end, is_gradual in inner:
        before, after = _median_us(blocks, start, middle), _median_us(blocks, middle, end)
        old, new = (
            np.median(blocks.phases_us[a:b], axis=0) for a, b in ((start, middle), (middle, end))
        )
        walls = blocks.wall_us[start:middle], blocks.wall_us[middle:end]
        centres = blocks.step[(start + middle) // 2], blocks.step[(middle + end) // 2]
        # A drift shows between its ends.
        early, late = (
            ((start + middle + 1) // 2, (middle + end) // 2) if is_gradual else (middle, middle)
        )
        change = StepTimeChange(
            step=int(blocks.step[middle]),
            time=round(float(blocks.time[middle]), 3),
            before_us=round(before, 1),
            after_us=round(after, 1),
            phase=PHASES[int(np.argmax((new - old) * np.sign(after - before)))],
            exact=bool(blocks.exact[middle]),
            in_every_phase=not _a_phase_stands_out(blocks, slice(start, early), slice(late, end)),
            noise_us=round(significance.difference(*walls, rate=MISSES).noise or 0, 1),
            new_optimizer=any(centres[0] < step <= centres[1] for step in new_optimizers),
        )
        if table is not None and change.exact:
            _refine(
                change,
                table,
                blocks.step[max(middle - 3, start)],
                blocks.step[min(middle + 3, end - 1)],
            )
        if is_gradual:
            change.gradual_until_step = change.step
            last = found[-1] if found and found[-1].gradual_until_step else None
            if last is not None and (last.after_us > last.before_us) == (after > before):
                last.after_us, last.gradual_until_step = change.after_us, change.step
                continue
        if found:
            found[-1].until_step, found[-1].until = change.step, change.time
        found.append(change)
    return found


def stands_out(quick: float, slow: float) -> bool:
    """Takes one part's two shares of a step. Tells whether it slowed far more than the rest."""
    return slow * (1 - quick) > UNEVEN_SWING * quick * (1 - slow) and 1 - quick >= _LEAST_REST


def _a_phase_stands_out(blocks: Blocks, *paces: slice) -> bool:
    """Tests the shares of the phases, which a machine that only got slower leaves as they are."""
    quick, slow = sorted(paces, key=lambda pace: blocks.wall_us[pace].mean())
    passes = blocks.phases_us[:, [PHASES.index("forward"), PHASES.index("backward")]].sum(axis=1)
    more_us = blocks.wall_us[slow].mean() - blocks.wall_us[quick].mean()
    # This cut is the best of about as many as the run has paces' worth of steps.
    tries = (len(PHASES) + 1) * max(int(blocks.steps.sum()) // PACE_STEPS, 1)
    for us in (*blocks.phases_us.T, passes):
        shares = np.minimum(us / blocks.wall_us, 1)
        shift = significance.difference(shares[quick], shares[slow], tries=min(tries, _MOST_BLOCKS))
        is_large = us[slow].mean() - us[quick].mean() > CAUSE * more_us
        if is_large and shift.is_real and stands_out(shift.before, shift.after):
            return True
    return False


def _drifts(blocks: Blocks, bounds: list[int]) -> list[bool]:
    """Tells for each inner bound whether it lies in a drift, where a jump is little of the change.

    Noise can look like a jump, so beside a drift a jump must also stand out from the noise.
    """
    fits = [_jump(blocks, *three) for three in zip(bounds, bounds[1:], bounds[2:], strict=False)]
    gradual = [jump / whole < _GRADUAL for whole, jump, _ in fits]
    for index in (*range(len(fits)), *reversed(range(len(fits)))):
        whole, jump, error = fits[index]
        beside = (n for n in (index - 1, index + 1) if 0 <= n < len(fits))
        if abs(jump) < _CLEAR_ERRORS * error:
            gradual[index] |= any(gradual[n] and fits[n][0] * whole > 0 for n in beside)
    return gradual


def _jump(blocks: Blocks, start: int, middle: int, end: int) -> tuple[float, float, float]:
    """Gives in logarithms the whole change, the jump beside a fitted slope, and its error."""
    whole = float(np.log(_median_us(blocks, middle, end) / _median_us(blocks, start, middle)))
    if (each_side := min(middle - start, end - middle)) <= _SMOOTHED_OVER:
        return whole, whole, 0
    rows = np.arange(middle - each_side, middle + each_side)
    terms = np.array((np.ones(len(rows)), rows - middle, rows >= middle), np.float64).T
    values = np.log(blocks.wall_us[rows])
    fitted = np.linalg.lstsq(terms, values, rcond=None)[0]
    error = 4 * np.std(values - terms @ fitted) / np.sqrt(len(rows))
    return whole, float(fitted[2]), float(error)


def _segments(values: Array, steps: Array) -> list[int]:
    """Finds the bounds with the least squared error, at a price for each (optimal partitioning)."""
    count = len(values)
    if count < _SMOOTHED_OVER:
        return [0, count]
    noise = 1.05 * float(np.median(np.abs(np.diff(values))))
    padded = np.pad(values, _SMOOTHED_OVER // 2, mode="reflect")
    smooth = np.median(sliding_window_view(padded, _SMOOTHED_OVER), axis=1)
    # The median of many steps is no outlier, even if its neighbours differ.
    is_sure = steps >= 4 * PACE_STEPS
    values = np.where(is_sure, values, smooth + np.clip(values - smooth, -2 * noise, 2 * noise))
    weights = np.where(is_sure, 3.0, 1.0)
    price = max(4 * noise**2 * np.log(count), np.log(PACE_FACTOR) ** 2)
    counts, sums, squares = (np.append([0], np.cumsum(weights * values**n)) for n in range(3))
    least, start_of = np.zeros(count + 1), np.zeros(count + 1, int)
    for end in range(1, count + 1):
        errors = (
            squares[end]
            - squares[:end]
            - (sums[end] - sums[:end]) ** 2 / (counts[end] - counts[:end])
        )
        start_of[end] = np.argmin(costs := least[:end] + errors + price)
        least[end] = costs[start_of[end]]
    bounds = [count]
    while bounds[0]:
        bounds.insert(0, int(start_of[bounds[0]]))
    return bounds


def _lasting(blocks: Blocks, bounds: list[int]) -> list[int]:
    """Drops the bounds of paces that are too brief, and those between paces that are too near."""
    seconds = blocks.steps * blocks.wall_us / 1e6
    shortest_s = min(PACE_S, max(seconds.sum() / 10, SHORTEST_PACE_S))
    while len(bounds) > 2:
        spans = list(pairwise(bounds))
        jumps = np.abs(np.diff(np.log([_median_us(blocks, *span) for span in spans])))
        lengths = [
            min(
                blocks.steps[a:b].sum() / PACE_STEPS,
                seconds[a:b].sum()
                / max(shortest_s, _SHORTEST_EPISODE_S if a > 0 and b < bounds[-1] else 0.0),
            )
            for a, b in spans
        ]
        if lengths[briefest := int(np.argmin(lengths))] < 1:
            sides = [index for index in (briefest - 1, briefest) if 0 <= index < len(jumps)]
            del bounds[1 + min(sides, key=jumps.__getitem__)]
        elif jumps.min() < np.log(PACE_FACTOR):
            del bounds[1 + int(jumps.argmin())]
        else:
            break
    return bounds


def _median_us(blocks: Blocks, start: int, end: int) -> float:
    order = start + np.argsort(blocks.wall_us[start:end])
    steps = np.cumsum(blocks.steps[order])
    return float(blocks.wall_us[order[np.searchsorted(steps, steps[-1] / 2)]])


def _refine(change: StepTimeChange, table: StepTable, first_step: float, last_step: float) -> None:
    """Moves a change to the step that best parts those of the old pace from those of the new."""
    near = np.flatnonzero((table.step >= first_step) & (table.step <= last_step))
    old, new = np.log(change.before_us), np.log(change.after_us)
    towards_new = (np.log(np.maximum(table["wall_us"][near], 1)) - old) / (new - old)
    if len(near):
        index = near[np.argmin(np.append([0], np.cumsum(np.clip(towards_new, 0, 1) - 0.5))[:-1])]
        change.step = int(table.step[index])
        change.time = round(float(table.ended[index] - table["wall_us"][index] / 1e6), 3)
