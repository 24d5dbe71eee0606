"""What got slower or faster between two reports, beyond the noise from step to step."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from math import hypot
from statistics import fmean
from typing import Any, Literal

import msgspec
import numpy as np
from msgspec import Struct

from stepscope.analysis import significance
from stepscope.analysis.metrics import flame
from stepscope.analysis.model.digest import PHASES, Digest, Flame, Operator, Step, by_size
from stepscope.analysis.model.environment import Environment, SettingDifference, differences
from stepscope.analysis.model.vocabulary import without_serial_numbers
from stepscope.analysis.ranks import totals
from stepscope.analysis.report import Report
from stepscope.analysis.run.changes import Throughput, WorkChange, throughput
from stepscope.analysis.significance import LaunchTimes, SlowdownEstimate, slower_by
from stepscope.analysis.thresholds import MISSES
from stepscope.analysis.trace.operators import MOST_OPERATORS
from stepscope.errors import StepscopeError
from stepscope.store.job_facts import Work
from stepscope.util.wording import counted, duration_us

VERSION = 1
# Among hundreds of operators, some would pass the test by chance; those are small.
SMALLEST_SHARE = 0.005
_OTHER_COUNT = 1.2
_NOTABLE_WAIT = 0.05
_WORK = {
    "samples": "samples",
    "tokens": "tokens",
    "nodes": "operators in the autograd graph",
    "elements": "values in its tensors",
}
Series = dict[str, list[float]]


class Change(Struct):
    kind: str
    name: str
    before_us: float
    after_us: float
    change_us: float
    # None for something new.
    change_pct: float | None
    # Half of the 95% interval. None when neither side has two steps.
    noise_us: float | None
    significant: bool

    @classmethod
    def of(cls, kind: str, name: str, old: float, new: float, noise: float | None) -> "Change":
        times = round(old, 3), round(new, 3), round(new - old, 3)
        percent = round(100 * (new / old - 1), 2) if old else None
        return cls(
            kind, name, *times, percent, noise and round(noise, 3), abs(new - old) > (noise or 0)
        )


class Rate(Struct):
    # "samples" or "tokens". The figures are for a second, on one rank.
    name: str
    before: float
    after: float
    change_pct: float
    # Where batches vary, this much of the change may come from which steps were counted.
    noise_pct: float = 0


class Diff(Struct):
    version: int
    before: str
    after: str
    step: Change
    # Only the significant ones, the largest first.
    changes: list[Change]
    notes: list[str]
    # What the verdict goes by: the time for the same work, with no wait for a core.
    slower_pct: SlowdownEstimate
    launches: tuple[int, int] = (1, 1)
    environment: list[SettingDifference] = []
    # The operators that only one side has, or that it calls more often or with other shapes.
    work: list[SettingDifference] = []
    throughput: list[Rate] = []
    # Whose times the step and its phases are: the "host"'s or the "device"'s.
    clock: str = "host"
    # For the page only: a mean step before and after, by "samples" and by the trace's "flame".
    flames: dict[str, tuple[Flame, Flame]] = {}

    def to_dict(self) -> dict[str, Any]:
        return {key: value for key, value in msgspec.to_builtins(self).items() if key != "flames"}

    def slower_than(self, percent: float) -> bool:
        """Tells whether work takes longer by more than this, and by more than the noise."""
        by = self.slower_pct
        return by.least > percent and (by.low is None or by.low > 0)

    def verdict(self, percent: float) -> Literal["slower", "within", "inconclusive"]:
        """Judges the change against a limit in percent.

        It is "within" only if work is no more than this slower, even with all the noise.
        """
        if self.slower_than(percent):
            return "slower"
        high = self.slower_pct.high
        return "within" if high is not None and high <= percent else "inconclusive"


def started(
    names: Sequence[str],
    launches: Sequence[Sequence[LaunchTimes]],
    works: Sequence[list[Work]],
    environments: Sequence[Environment],
    work: list[SettingDifference],
) -> Diff:
    """Gives the verdict on two sides, with no changes listed yet. `work` is how theirs differs."""
    old, new = (fmean(launch.own_us.mean() for launch in side) for side in launches)
    step = Change.of("step", "step time", old, new, None)
    done = rates(throughput(works[0], old), throughput(works[1], new), step)
    more_work = next(((1 + rate.change_pct / 100) * new / old for rate in done[-1:]), 1)
    if all(abs(more_work - 1) <= rate.noise_pct / 100 + SMALLEST_SHARE for rate in done[-1:]):
        more_work = 1
    slower = slower_by(
        *launches, more_work=more_work, is_the_same_graph=not work and more_work == 1
    )
    if slower.low is not None and slower.high is not None:
        margin = slower.measured - slower.low if new > old else slower.high - slower.measured
        step = Change.of("step", "step time", old, new, margin / 100 * old * more_work)
    counts = len(launches[0]), len(launches[1])
    found = Diff(VERSION, names[0], names[1], step, [], [], slower, counts)
    found.environment, found.work = differences(*environments), work
    # A guess at the batch still tells by what factor the work has changed, but is no rate.
    known = ([each for each in side if each.is_known] for side in works)
    found.throughput = rates(throughput(next(known), old), throughput(next(known), new), step)
    if bool(environments[0]) != bool(environments[1]):
        found.notes.append("Only one side has its environment on record, so that is not compared.")
    waits = [fmean(launch.no_core_us for launch in side) for side in launches]
    if max(waits) > _NOTABLE_WAIT * old:
        found.notes.append(
            f"The wait for a core is set aside: {duration_us(waits[0])} a step before, and "
            f"{duration_us(waits[1])} after."
        )
    if slower.least < slower.measured - 100 * _NOTABLE_WAIT:
        found.notes.append(
            "Backward is slower too, on the same graph, as on a slower machine. Launch each side "
            "several times, in turns, to tell the machine from the code."
        )
    return found


def worth_listing(changes: Sequence[Change], step: Change) -> list[Change]:
    smallest_us = SMALLEST_SHARE * step.before_us
    kept = (each for each in changes if each.significant and abs(each.change_us) >= smallest_us)
    return sorted(kept, key=lambda each: -abs(each.change_us))


def other_work(before: list[Work], after: list[Work]) -> list[SettingDifference]:
    if not before or not after:
        return []
    more, less = WorkChange(before, after), WorkChange(after, before)
    return [
        SettingDifference(words, *(f"{count:,.0f}" for count in more.medians(name)))
        for name, words in _WORK.items()
        if more.has_grown(name) or less.has_grown(name)
    ]


def _launch(report: Report) -> LaunchTimes:
    steps = np.array(_steps(report, lambda step: step.duration_us))
    gauge = np.array(_steps(report, lambda step: step.phases_us.get("backward", 0)))
    found, first = LaunchTimes(steps, gauge), report.ranks[0]
    if first.device is not None:
        found.busy = 1 - fmean(_steps(report, lambda s: s.device.idle_us if s.device else 0)) / (
            steps.mean() or 1
        )
    elif (sampled := first.sampled) and sampled.step_us:
        running, waiting = (
            sampled.states_us[n] / sampled.step_us for n in ("running", "waiting_for_a_core")
        )
        found.own_us, found.gauge_us = (
            steps * (1 - waiting),
            gauge * running / (running + waiting or 1),
        )
        found.on_a_core, found.no_core_us = running / (1 - waiting or 1), waiting * steps.mean()
        # A few steps have more or less of that wait than the seconds around them.
        found.doubt_us = 2 * found.no_core_us
    return found


def compare(before: Report, after: Report) -> Diff:
    for report in (before, after):
        if not report.ranks:
            raise StepscopeError(f"{report.path} holds no trace to compare.")
    sides = before, after
    found = started(
        [report.path for report in sides],
        [[_launch(report)] for report in sides],
        [report.work for report in sides],
        [report.environment for report in sides],
        list(_other_operators(before, after)) or other_work(before.work, after.work),
    )
    step, notes = found.step, found.notes
    changes = []
    for kind, series in _SERIES.items():
        old, new = series(before), series(after)
        if old and new:
            never = [0.0] * len(next(iter(old.values()))), [0.0] * len(next(iter(new.values())))
            for name in old | new:
                changes.append(
                    change_of(kind, name, old.get(name, never[0]), new.get(name, never[1]))
                )
    notes += [*before.problems, *after.problems]
    if step.noise_us is None:
        notes.append("With one step on each side the noise is unknown, so every change is listed.")
    if before.ranks[0].has_operators != after.ranks[0].has_operators:
        notes.append("Only one side recorded operators, which itself slows a step down.")
    for side, report in (("before", before), ("after", after)):
        if apart := _set_apart(report):
            notes.append(
                f"Set apart, for doing more than training: {counted(len(apart), 'step')} {side}."
            )
    notes += totals.notes_on_changes(before.ranks[0], after.ranks[0])
    found.changes = worth_listing(changes, step)
    found.clock = "device" if before.ranks[0].device else "host"
    earlier, later = _flames(before), _flames(after)
    found.flames = {name: (earlier[name], later[name]) for name in earlier if name in later}
    return found


def _flames(report: Report) -> dict[str, Flame]:
    found = {
        "samples": [digest.sampled.flame for digest in report.ranks if digest.sampled],
        "flame": [flame.to_compare(digest.flame, 1 / len(digest.steps)) for digest in report.ranks],
    }
    return {name: flame.mean(flames) for name, flames in found.items() if flames}


def rates(before: Throughput | None, after: Throughput | None, step: Change) -> list[Rate]:
    found = []
    noise = round(hypot(*(side.noise_pct for side in (before, after) if side)), 1)
    for name in ("samples", "tokens"):
        old, new = (getattr(side, f"{name}_per_step", None) for side in (before, after))
        if old and new and step.before_us and step.after_us:
            old, new = 1e6 * old / step.before_us, 1e6 * new / step.after_us
            change = round(100 * (new / old - 1), 2)
            found.append(Rate(name, round(old, 2), round(new, 2), change, noise))
    return found


def _other_operators(before: Report, after: Report) -> Iterator[SettingDifference]:
    """Lists the costliest first. A digest may lack cheap operators, which would then seem new."""
    old, new = (
        {
            each.name: each
            for each in report.operators
            if each.kind == "operator" and without_serial_numbers(each.name) == each.name
        }
        for report in (before, after)
    )
    is_whole = max(len(old), len(new)) < MOST_OPERATORS
    costs = {
        name: max(side[name].total_us_per_step for side in (old, new) if name in side)
        for name in (old | new if old and new else ())
    }
    largest = _largest_shapes(before), _largest_shapes(after)
    for name in sorted(costs, key=lambda name: -costs[name]):
        first, second = old.get(name), new.get(name)
        calls = [each.calls_per_step if each else 0 for each in (first, second)]
        counts = is_whole or costs[name] > SMALLEST_SHARE * before.step_us
        if counts and max(calls) > _OTHER_COUNT * min(calls):
            yield SettingDifference(f"{name}, calls", *(f"{count:.4g}" for count in calls))
        shapes = [side.get(name, "") for side in largest]
        if all(shapes) and shapes[0] != shapes[1]:
            yield SettingDifference(f"{name}, shapes", *shapes)


def _largest_shapes(report: Report) -> dict[str, str]:
    seen: dict[str, set[str]] = defaultdict(set)
    for operator in (each for digest in report.ranks for each in digest.operators):
        seen[operator.name].update(part.name for part in operator.shapes)
    return {name: max(shapes, key=by_size, default="") for name, shapes in seen.items()}


def _over_ranks(rows: Sequence[Sequence[float]], ranks: int) -> list[float]:
    """Gives one sample for each step, since ranks in lockstep are not independent samples."""
    return [sum(column) / ranks for column in zip(*rows, strict=False)]


def _ordinary(apart: set[int | None], digest: Digest, by_step: list[float]) -> list[float]:
    """Leaves out the steps that any rank has set apart, since the others waited in them."""
    kept = [value for value, s in zip(by_step, digest.steps, strict=False) if s.step not in apart]
    return kept or by_step


def _set_apart(report: Report) -> set[int | None]:
    return {step.step for digest in report.ranks for step in digest.steps if step.set_apart}


def _steps(report: Report, read: Callable[[Step], float]) -> list[float]:
    apart = _set_apart(report)
    rows = [_ordinary(apart, digest, list(map(read, digest.steps))) for digest in report.ranks]
    if len({digest.rank for digest in report.ranks}) < len(rows):
        return [value for row in rows for value in row]  # Windows of one rank, one after another.
    return _over_ranks(rows, len(rows))


def _phases(report: Report) -> Series:
    return {p: _steps(report, lambda step: step.phases_us.get(p, 0)) for p in PHASES}  # noqa: B023


def _device(report: Report) -> Series:
    names = ("compute", "communication", "memory", "idle") if report.ranks[0].device else ()
    return {n: _steps(report, lambda s: getattr(s.device, f"{n}_us", 0)) for n in names}  # noqa: B023


def _operators(of: Callable[[Digest], list[Operator]]) -> Callable[[Report], Series]:
    def series(report: Report) -> Series:
        rows, apart = defaultdict(list), _set_apart(report)
        for digest in report.ranks:
            for operator in of(digest):
                name = without_serial_numbers(operator.name)
                rows[name].append(_ordinary(apart, digest, operator.self_by_step_us))
        return {name: _over_ranks(each, len(report.ranks)) for name, each in rows.items()}

    return series


_SERIES: dict[str, Callable[[Report], Series]] = {
    "phase": _phases,
    "device": _device,
    "collective": lambda report: totals.communication_series(report.ranks),
    "operator": _operators(lambda digest: digest.operators),
    "kernel": _operators(lambda digest: digest.kernels),
}


def change_of(
    kind: str, name: str, before: significance.Values, after: significance.Values
) -> Change:
    return Change.of(kind, name, *significance.difference(before, after, rate=MISSES))
