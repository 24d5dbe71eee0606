"""Samples that were taken by the clock, and not by steps."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import groupby
from statistics import median

from stepscope import classify
from stepscope.analysis.metrics.owners import grouped
from stepscope.analysis.model.finding import Basis
from stepscope.analysis.model.incidents import RankState, StalledRanks
from stepscope.analysis.model.profile import (
    TRAINS,
    Block,
    Loop,
    Profile,
    Sample,
    innermost_line,
    no_core_share,
    share_in,
    threads_of,
    total_us,
)
from stepscope.analysis.thresholds import STRETCHES
from stepscope.classify import Activity, Origin, Stack
from stepscope.store.samples import Samples, ThreadState
from stepscope.store.trouble import WorkerStack

_SERVING = {"asyncio", "concurrent", "multiprocessing", "queue", "selectors", "socketserver"}
_SERVING |= {"socket", "threading"}
_CONTENDED = 0.15
# A gap between updates is long when it takes this many times the median, and some samples more.
_LONG_GAP, _SOME_SAMPLES = 4, 10


class TimedProfile(Profile):
    """A second takes the place of a step."""

    basis = Basis.CLOCK_SAMPLES

    def __init__(self, stored: Samples, rank: int) -> None:
        super().__init__(stored, rank)
        period, threads = stored.periods[0], list(threads_of(stored.job))
        self.seconds, chosen = (period.end_ns - period.start_ns) / 1e9, _working_threads(threads)
        self.other_threads = {name: samples for name, _, samples in threads if name not in chosen}
        self.samples = [
            sample
            for name, _, samples in threads
            for sample in samples
            if name in chosen and sample.activity is not Activity.PROFILER
        ]
        self.trains = bool(self.doing(*TRAINS))
        self.subject = "Training" if self.trains else "The job"
        self.loop = Loop(sample.stack for sample in self.doing(*TRAINS))
        if self.trains:
            self._mark_long_gaps()
        else:
            self.loop.add(sample.stack for sample in self.doing(Activity.MODEL))
        self._mark_interruptions()
        if stored.outside is not None:
            self._mark_waits_seen_from_outside()
        self.idle = [] if self.trains else self._take_out_waits_for_work()
        self.count, step_us = len(self.samples), self.us / self.seconds
        for sample in self.samples:
            position = (sample.time_ns - period.start_ns) / 1e9 / self.seconds
            sample.rank = rank
            sample.blocks = {min(max(int(position * STRETCHES), 0), STRETCHES - 1): 1}
        no_core = no_core_share(period.cpu)
        self.blocks = [
            Block(n, self.seconds / STRETCHES, step_us, no_core) for n in range(STRETCHES)
        ]

    def _mark_long_gaps(self) -> None:
        # No steps are marked, so the gaps between backward passes and updates stand for them.
        stretches = groupby(self.samples, lambda sample: sample.activity in TRAINS)
        gaps = [list(samples) for trains, samples in stretches if not trains]
        longest = _LONG_GAP * median(map(len, gaps or [[]])) + _SOME_SAMPLES
        long = [gap for gap in gaps if len(gap) > longest]
        self.long_share = len(long) / (len(gaps) or 1)
        for sample in (sample for gap in long for sample in gap):
            sample.is_long = True

    def _mark_waits_seen_from_outside(self) -> None:
        # Seen from outside, a wait for the GIL or for a collective looks like any other.
        assert self.stored.outside is not None
        waits = set(self.stored.outside.waits) if self.stored.outside.world_size > 1 else set()
        holding = [
            s for its in self.other_threads.values() for s in its if s.state is ThreadState.PYTHON
        ]
        contended = total_us(holding) / 1e6 / self.seconds > _CONTENDED
        for sample in self.samples:
            if sample.stack and (sample.stack[-1].file, sample.stack[-1].line) in waits:
                sample.activity = Activity.COMMUNICATION
            elif contended and sample.state is ThreadState.BLOCKED:
                others = self.others_by_time.get(sample.time_ns, ())
                held = any(other.state is ThreadState.PYTHON for other in others)
                if held and sample.activity in classify.COMPUTE:
                    sample.activity = Activity.WAITING_FOR_GIL

    def _take_out_waits_for_work(self) -> list[Sample]:
        """Leaves out a server's wait for its next request, and a loop's sleep between two calls."""
        calling = {_caller(self, sample.stack) for sample in self.doing(Activity.MODEL)}
        idle = []
        for line in grouped(self.doing(Activity.OTHER), innermost_line).values():
            waits = [
                sample
                for sample in line
                if sample.state in (ThreadState.BLOCKED, ThreadState.UNKNOWN)
            ]
            if not calling:  # With no model in sight, there is no telling the loop from its work.
                idle += [s for s in waits if s.stack and classify.package(s.stack[-1]) in _SERVING]
                continue
            for sample in waits:
                below = sample.stack[self.loop.depth(sample.stack) :]
                if all(classify.origin(frame) is not Origin.USER for frame in below) and (
                    _caller(self, sample.stack) not in calling
                    or (below and all(classify.package(frame) in _SERVING for frame in below))
                ):
                    idle.append(sample)
        taken = set(idle)
        self.samples = [sample for sample in self.samples if sample not in taken]
        return idle


def _caller(profile: Profile, stack: Stack) -> tuple[str, str] | None:
    """Finds the innermost function of the loop that is not Python's or torch's."""
    loop = [
        f for f in stack[: profile.loop.depth(stack)] if classify.origin(f) is not Origin.RUNTIME
    ]
    return classify.function_of(loop[-1]) if loop else None


def _entry(sample: Sample) -> tuple[str, str] | None:
    own = (frame for frame in sample.stack if classify.origin(frame) is not Origin.RUNTIME)
    return next(map(classify.function_of, own), None)


def _working_threads(threads: Sequence[tuple[str, bool, list[Sample]]]) -> set[str]:
    """Picks the main thread, unless the model runs only on others, as in a server's pool."""
    computing = [
        (is_main, sample)
        for _, is_main, samples in threads
        for sample in samples
        if sample.activity in classify.COMPUTE
    ]
    if not computing or any(is_main for is_main, _ in computing):
        return {name for name, is_main, _ in threads if is_main}
    entries = {_entry(sample) for _, sample in computing}
    return {
        name
        for name, is_main, samples in threads
        if not is_main and any(_entry(sample) in entries - {None} for sample in samples)
    }


# Whether a job that was sampled from outside stood still.


_STILL = 0.95
_AWAKE = 0.02


def find_stalled_ranks(profiles: Mapping[int, TimedProfile]) -> StalledRanks | None:
    ranks = {rank: found for rank, each in profiles.items() if (found := state_if_still(each))}
    outside = next(iter(profiles.values())).stored.outside
    if outside is None or len(ranks) < len(profiles):
        return None
    waits = len(ranks) > 1 and any(each.seems_to_wait for each in ranks.values())
    waits |= all(each.waits_for_its_device for each in ranks.values())
    if not waits and not all(map(_is_asleep, profiles.values())):
        return None
    seconds = max(profile.seconds for profile in profiles.values())
    return StalledRanks(ranks, 0 if outside.world_size > len(ranks) else len(ranks), seconds)


def state_if_still(profile: TimedProfile) -> RankState | None:
    """Gives None unless the process stayed in one function of the user's, doing one thing."""
    samples, outside = [*profile.samples, *profile.idle], profile.stored.outside
    if not samples or outside is None:
        return None
    stack = Counter(sample.stack for sample in samples).most_common(1)[0][0]
    here = [sample for sample in samples if _own_calls(sample.stack) == _own_calls(stack)]
    doing = {classify.activity(sample.stack) for sample in samples} - {Activity.OTHER}
    if len(here) < _STILL * len(samples) or doing - {classify.activity(stack)}:
        return None
    place = (stack[-1].file, stack[-1].line) if stack else None
    # The line's text is not stored, so one of its kind stands for it.
    line = ".wait()" if place in outside.waits else ".item()" if place in outside.syncs else ""
    workers = [
        WorkerStack(worker.pid, list(Counter(s.stack for s in its).most_common(1)[0][0]))
        for worker in profile.stored.workers
        for *_, its in threads_of(worker)
        if its and classify.activity(stack) is Activity.LOADER
    ]
    return RankState(
        list(stack), line=line, workers=workers, on_a_device=profile.settings.device != "CPU"
    )


def _own_calls(stack: Stack) -> list[tuple[str, str]]:
    return [classify.function_of(frame) for frame in stack if classify.origin(frame) is Origin.USER]


def _is_asleep(profile: TimedProfile) -> bool:
    # A server that listens is not asleep, and nor is a main thread that waits for a busy one.
    samples = [*profile.samples, *profile.idle]
    is_quiet = profile.plain_period.cpu.process / profile.seconds < _AWAKE
    runs = share_in(samples, ThreadState.PYTHON, ThreadState.NATIVE) >= 1 - _STILL
    return is_quiet and not runs and not classify.listens(samples[0].stack)
