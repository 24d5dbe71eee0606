"""The stack samples of one rank's window, in blocks of whole steps."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from statistics import median

import numpy as np

from stepscope import classify
from stepscope.analysis.model.finding import Basis
from stepscope.analysis.model.profile import Block, Profile, Sample, no_core_share, threads_of
from stepscope.analysis.thresholds import STRETCHES
from stepscope.classify import Activity
from stepscope.store.samples import Period, Samples
from stepscope.store.step_log import LONG

# A long step also outlasts the usual ones by this many samples.
_SEVERAL = 3


class WindowProfile(Profile):
    basis = Basis.WINDOW_SAMPLES

    def __init__(self, stored: Samples, rank: int = 0) -> None:
        super().__init__(stored, rank)
        threads = list(threads_of(stored.job))
        self.other_threads = {name: samples for name, main, samples in threads if not main}
        everything = [sample for _, main, samples in threads if main for sample in samples]
        for period in stored.periods:
            self._take_whole_steps(period, everything)
        self.samples = [s for s in self.samples if s.activity is not Activity.PROFILER]
        self.lone_collection_ns = self._leave_out_a_lone_collection()
        self._remove_the_profilers_cost()
        self._time_the_blocks(self._find_long_steps())
        self._mark_interruptions()
        self._mark_waits_for_requests()

    def _take_whole_steps(self, period: Period, everything: list[Sample]) -> None:
        samples = [s for s in everything if period.start_ns <= s.time_ns <= period.end_ns]
        if not samples:
            return
        # The traced period begins and ends with a step. The other begins and ends in one.
        first, last = period.first_step + (not period.traced), samples[-1].step
        lengths = Counter(sample.step for sample in samples)
        usual = median(lengths.values())
        if lengths[first - 1] > 2 * usual + _SEVERAL:
            first -= 1
        if not period.traced and lengths[last] <= 2 * usual + _SEVERAL:
            last -= 1
        elif period.traced and last > first and period.steps is not None:
            cut_short = lengths[first + period.steps] <= 2 * usual + _SEVERAL
            last = first + period.steps - cut_short
        if last >= first and (kept := [s for s in samples if first <= s.step <= last]):
            for sample in kept:
                sample.traced, sample.rank = period.traced, self.rank
            self.samples += kept
            for steps in np.array_split(np.arange(first, last + 1), STRETCHES)[: last - first + 1]:
                for sample in (each for each in kept if steps[0] <= each.step <= steps[-1]):
                    sample.blocks = {len(self.blocks): 1}
                no_core = no_core_share(period.cpu)
                self.blocks.append(Block(int(steps[0]), len(steps), 0, no_core, period.traced))

    def _leave_out_a_lone_collection(self) -> int:
        """A window can itself set off a rare full collection. Returns that one's length."""
        lengths = {(start, end): end - start for start, end in self.stored.collections_ns}
        start, end = max(lengths, key=lengths.__getitem__, default=(0, 0))
        rest = [sample for sample in self.samples if not start <= sample.time_ns < end]
        alike = sum(3 * length > end - start for length in lengths.values())
        if alike > 1 or len(self.samples) - len(rest) <= _SEVERAL:
            return 0
        self.samples = rest
        return end - start

    def _remove_the_profilers_cost(self) -> None:
        """It slows operators and little else. The plain steps show by how much."""
        means = []
        for traced in (True, False):
            ours = [s for s in self.samples if s.traced is traced]
            by_step = _by_step(s for s in ours if s.activity in classify.COMPUTE)
            steps = [by_step[n] for n in range(ours[0].step, ours[-1].step + 1)] if ours else [0]
            means.append(median(steps) or sum(steps) / len(steps))
        if 0 < means[1] < means[0]:
            for sample in self.samples:
                if sample.traced and sample.activity in classify.COMPUTE:
                    sample.us *= means[1] / means[0]

    def _time_the_blocks(self, long_steps: set[int]) -> None:
        lengths = _by_step(self.samples)
        for block in self.blocks:
            steps = range(block.first_step, block.first_step + int(block.steps))
            ordinary = [lengths[step] for step in steps if step not in long_steps]
            block.step_us = sum(ordinary) / (len(ordinary) or 1)
        for sample in self.samples:
            sample.is_long = sample.step in long_steps
        self.count, self.long_share = len(self.samples), len(long_steps) / (self.steps or 1)

    def _find_long_steps(self) -> set[int]:
        """Leaves out those that merely train more, as a longer batch or a second network does."""
        if not self.samples:
            return set()
        lengths, backward = _by_step(self.samples), _by_step(self.doing(Activity.BACKWARD))
        slack = _SEVERAL * median(sample.us for sample in self.samples)
        # Steps that are shorter than the period have no sample.
        empty = [0.0] * (int(self.steps) - len(lengths))
        usual = median([*lengths.values(), *empty])
        usual_backward = median([*(backward[step] for step in lengths), *empty])
        return {
            step
            for step, length in lengths.items()
            if length > LONG * usual + slack
            and backward[step] - usual_backward < (length - usual) / 5
        }


def _by_step(samples: Iterable[Sample]) -> defaultdict[int, float]:
    lengths: defaultdict[int, float] = defaultdict(float)
    for sample in samples:
        lengths[sample.step] += sample.us
    return lengths
