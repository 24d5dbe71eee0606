"""Which rank the others wait for. In synchronous training all show the same step time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from msgspec import Struct

from stepscope.analysis import significance
from stepscope.analysis.model.spans import Array
from stepscope.analysis.thresholds import SLOW_RANK

_IN_MOST_STEPS = 0.6
_FEWEST_STEPS, _MOST_STEPS_LAST = 15, 0.8
# The step log misses most of the work in backward, which takes up to twice as long as the rest.
_WITH_BACKWARD = 3
# So many steps show a rank that has only just become slow.
_LATELY = 40
_WATCHED = {
    "garbage_collection": ["gc_us"],
    "data_loading": ["data_us"],
    "optimizer": ["optimizer_us"],
    # Their sum is measured, but the split is an estimate.
    "forward": ["forward_us", "loop_us"],
    "backward": ["backward_cpu_us"],
}

# In the order in which they follow backward, where the devices have met.
_ON_THE_DEVICE = {
    "optimizer": "optimizer",
    "other": "other",
    "data": "data_loading",
    "forward": "forward",
}


class Straggler(Struct):
    rank: int
    phase: str
    # In a typical step: how much longer it works than the others, and how much of that in `phase`.
    delay_us: float
    phase_delay_us: float
    share: float
    # Known only from traces.
    steps_last: int | None = None
    steps: int | None = None
    # Known only from the watch's device time.
    on_device: bool = False


class MovingImbalance(Struct):
    lost_us: float
    share: float
    steps: int
    # How many were the slowest in some step.
    ranks: int


@dataclass
class WatchedSteps:
    """Holds the last steps of each rank, as the watch has timed them."""

    # By rank, and by the step log's names.
    medians: Mapping[int, Mapping[str, int]]
    # For each rank, its wall time and its own work by step.
    by_step: Sequence[Mapping[int, tuple[int, int]]]
    count: int
    on_a_device: bool = False

    @property
    def lacks_the_device(self) -> bool:
        return self.on_a_device and not _are_timed(self.medians)

    @cached_property
    def straggler(self) -> Straggler | None:
        found = from_medians(self.medians)
        return found if found and self._is_no_chance(found.rank) else None

    def was_late_by_chance(self, rank: int, excess_us: float) -> bool:
        """Tells whether a rank that worked this much longer in a window only had its turn.

        So it is where the ranks take turns, it is no slower than they, and they are as late too.
        """
        if self.lacks_the_device or self.moving is None or rank not in self.medians:
            return False
        others = np.delete(self._work_us, list(self.medians).index(rank), axis=0)
        latest_us = float((others.max(axis=0) - self._work_us.min(axis=0)).max())
        is_slower = self._is_no_chance(rank) or self._is_no_chance(rank, last=_LATELY)
        return excess_us <= _WITH_BACKWARD * latest_us and not is_slower

    @cached_property
    def _work_us(self) -> Array:
        """Has a row for each rank, and a column for each step that all of them have."""
        steps = sorted(set.intersection(*map(set, self.by_step)))
        waits = [[times.get("waiting_us", 0)] for times in self.medians.values()]
        work = [[each[step][1] for step in steps] for each in self.by_step]
        return np.asarray(np.array(work) - waits)

    def _is_no_chance(self, suspect: int, *, last: int = 0) -> bool:
        """Tests its own work against the others', in the same steps."""
        if not self.by_step or (work := self._work_us[:, -last:]).shape[1] < 2:
            return True  # Only the medians are known.
        row = list(self.medians).index(suspect)
        excess = work[row] - np.median(np.delete(work, row, axis=0), axis=0)
        return significance.above_zero(np.sign(excess), tries=len(work))

    @cached_property
    def moving(self) -> MovingImbalance | None:
        return _moving(self.by_step)


def _are_timed(medians: Mapping[int, Mapping[str, int]]) -> bool:
    return all("device_forward_us" in times for times in medians.values())


def _moving(by_rank: Sequence[Mapping[int, tuple[int, int]]]) -> MovingImbalance | None:
    steps = sorted(set.intersection(*map(set, by_rank))) if len(by_rank) > 1 else []
    if len(steps) < _FEWEST_STEPS:
        return None
    wall, work = np.array([[each[step] for step in steps] for each in by_rank], float).transpose(
        2, 0, 1
    )
    own = work - np.median(work, axis=1, keepdims=True) + np.median(work)
    lost_us, step_us = float(np.median(own.max(axis=0) - own.mean(axis=0))), float(np.median(wall))
    slowest = np.bincount(work.argmax(axis=0))
    # Ranks that never meet just differ.
    waits = np.median(np.ptp(wall, axis=0)) < np.median(np.ptp(work, axis=0)) / 2
    if not waits or lost_us <= SLOW_RANK * step_us or slowest.max() > _MOST_STEPS_LAST * len(steps):
        return None
    return MovingImbalance(
        round(lost_us, 1), round(lost_us / step_us, 4), len(steps), int((slowest > 0).sum())
    )


def find(ranks: list[int], step_us: Array, work_us: Mapping[str, Array]) -> Straggler | None:
    """Finds the rank that the others wait for.

    Each array has a row for each rank and a column for each step. Waiting is not work.
    """
    if len(ranks) < 2 or not step_us.size:
        return None
    work = np.sum(list(work_us.values()), axis=0)
    times_last = np.bincount(work.argmax(axis=0), minlength=len(ranks))
    suspect, typical_step = int(times_last.argmax()), float(np.median(step_us))

    def excess(times: Array) -> float:
        return float(np.median(times[suspect] - np.median(np.delete(times, suspect, 0), axis=0)))

    # The others must really have waited: ranks that never meet may just differ in speed.
    delay = min(excess(work), -excess(step_us - work))
    steps = step_us.shape[1]
    if times_last[suspect] < _IN_MOST_STEPS * steps or delay <= SLOW_RANK * typical_step:
        return None
    by_phase = {phase: excess(times) for phase, times in work_us.items()}
    phase = max(by_phase, key=by_phase.__getitem__)
    return Straggler(
        rank=ranks[suspect],
        phase=phase,
        delay_us=round(delay, 1),
        phase_delay_us=round(by_phase[phase], 1),
        share=round(delay / typical_step, 4),
        steps_last=int(times_last[suspect]),
        steps=steps,
    )


def from_medians(medians: Mapping[int, Mapping[str, int]]) -> Straggler | None:
    """Finds the straggler by the ranks' median phases.

    The watch cannot tell waiting from work, since the others wait in some later phase.

    So the straggler is the rank that stands out in the earliest phase. In backward, where all ranks
    end together, only CPU time can stand out.
    """
    if len(medians) < 2:
        return None
    ranks = list(medians)
    walls = np.array([medians[rank]["wall_us"] for rank in ranks], float)
    step = float(np.median(walls))
    found = []

    def times(*columns: str) -> Array:
        return np.array([sum(medians[rank].get(c, 0) for c in columns) for rank in ranks], float)

    def excess(each: Array, suspect: int) -> float:
        return float(each[suspect] - np.median(np.delete(each, suspect)))

    if _are_timed(medians):
        # The host's times would blame whichever rank waits for its device, as one that logs does.
        for column, phase in _ON_THE_DEVICE.items():
            own = times(f"device_{column}_us")
            suspect = int(own.argmax())
            delay = phase_delay = excess(own, suspect)
            on_device = excess(times(f"device_{column}_busy_us"), suspect) > delay / 2
            if on_device and phase == "forward" and delay > 0:
                # Its backward is slower too, but the others' waits hide that.
                delay *= 1 + times("device_backward_us")[suspect] / own[suspect]
            elif phase == "forward" and excess(times("loop_us"), suspect) > delay / 2:
                phase = "other"
            if excess(walls, suspect) < delay / 2 and delay > SLOW_RANK * step > 0:
                delay, share = round(float(delay), 1), round(float(delay) / step, 4)
                found.append(
                    Straggler(ranks[suspect], phase, delay, phase_delay, share, on_device=on_device)
                )
        return _earliest_of_the_large(found)
    for phase, columns in _WATCHED.items():
        own = times(*columns)
        if phase == "forward":
            own = own - times("waiting_us")
        suspect = int(own.argmax())
        delay = excess(own, suspect)
        # The waits are only sampled, so what rests on them alone must be larger.
        if excess(times(*columns), suspect) < delay / 2 and delay < 2 * SLOW_RANK * step:
            continue
        if excess(walls, suspect) < delay / 2 and delay > SLOW_RANK * step > 0:
            in_the_loop = (
                phase == "forward"
                and excess(times("loop_us") - times("waiting_us"), suspect) > delay / 2
            )
            named = "other" if in_the_loop else phase
            found.append(Straggler(ranks[suspect], named, delay, delay, round(delay / step, 4)))
    return _earliest_of_the_large(found)


def _earliest_of_the_large(found: list[Straggler]) -> Straggler | None:
    largest = max((straggler.delay_us for straggler in found), default=0)
    return next((straggler for straggler in found if straggler.delay_us >= 0.7 * largest), None)
