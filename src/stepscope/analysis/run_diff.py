"""What changed between two runs, or between two ranges of one run's steps."""

from dataclasses import dataclass
from math import inf
from pathlib import Path

import numpy as np

from stepscope.analysis.diff import (
    SMALLEST_SHARE,
    VERSION,
    Change,
    Diff,
    about_environments,
    change_of,
    rates,
)
from stepscope.analysis.metrics import sampled_flame
from stepscope.analysis.metrics.run_timeline import RunTimeline
from stepscope.analysis.model.environment import Difference, differences
from stepscope.analysis.readers import run_record
from stepscope.analysis.readers.run_record import Record
from stepscope.analysis.run import growth, work
from stepscope.analysis.run.run_profile import RunProfile
from stepscope.analysis.run.work import WorkChange
from stepscope.errors import StepscopeError
from stepscope.store.step_facts import Work
from stepscope.store.step_log import are_long

Steps = tuple[int, int]
_PHASES = {
    "data_loading": "data_us",
    # Their sum is measured, but the split is an estimate.
    "loop_and_forward": "loop_us",
    "backward": "backward_us",
    "optimizer": "optimizer_us",
    "garbage_collection": "gc_us",
}
# Neighbouring steps rise and fall together, so the noise is that between this many stretches.
_STRETCHES = 8
_WARM_UP_STEPS = 5
_WORK = {
    "samples": "samples",
    "tokens": "tokens",
    "nodes": "operators in the autograd graph",
    "elements": "values in its tensors",
}


@dataclass
class Side:
    name: str
    # By the step log's names: the mean of each stretch.
    series: dict[str, list[float]]
    long_share: float
    timelines: dict[int, RunTimeline]
    steps: tuple[float, float]
    environment: dict[str, str]

    @property
    def work(self) -> list[Work]:
        first = self.timelines.get(min(self.timelines, default=0))
        return [] if first is None else work.counted(first.log, *self.steps)

    def profile(self, rank: int) -> RunProfile:
        return growth.profile_of(self.timelines[rank], *self.steps)


def side(path: Path, run: str | None, steps: Steps | None) -> Side:
    if (found := run_record.in_control_folder(path, run) or run_record.of_a_capture(path)) is None:
        raise StepscopeError(f"{path} holds no step log.")
    first, end = (steps[0], steps[1] + 1) if steps else (0, inf)
    name = f"run {found.run}" + (f", steps {steps[0]}-{steps[1]}" if steps else "")
    series, long_share = _from_the_step_log(found, first, end) or _from_periods(found, first, end)
    if not series["wall_us"]:
        raise StepscopeError(f"There are no such steps in {name}.")
    timelines = {each.header.rank: each for each in found.timelines}
    environment = min(found.environments.items(), default=(0, {}))[1]
    return Side(name, series, long_share, timelines, (first, end), environment)


def _from_the_step_log(
    found: Record, first: float, end: float
) -> tuple[dict[str, list[float]], float] | None:
    if not found.tables:
        return None
    table = found.tables[min(found.tables)]
    logged_from = found.timelines[0].periods[0].first_step if found.timelines else table.step[0]
    if table.step[0] > max(first, logged_from + _WARM_UP_STEPS):
        return None
    chosen = np.flatnonzero((table.step >= first) & (table.step < end) & ~table.profiled)
    if len(chosen) > 4 * _WARM_UP_STEPS:
        chosen = chosen[chosen >= _WARM_UP_STEPS]
    long = are_long(walls := table["wall_us"][chosen])
    stretches = [s for s in np.array_split(chosen[~long], _STRETCHES) if len(s)]
    names = ("wall_us", *_PHASES.values())
    series = {
        name: [sum(float(table[each][s].mean()) for each in _summed(name)) for s in stretches]
        for name in names
    }
    return series, float(walls[long].sum() / max(walls.sum(), 1))


def _from_periods(found: Record, first: float, end: float) -> tuple[dict[str, list[float]], float]:
    periods = [
        period
        for timeline in found.timelines[:1]
        for period in timeline.periods
        if period.ordinary_steps
        and first < period.first_step + period.steps
        and period.first_step < end
    ]
    stretches = [s for s in np.array_split(np.arange(len(periods)), _STRETCHES) if len(s)]
    series = {
        name: [
            sum(periods[i].ordinary_us.get(n, 0) for i in stretch for n in _summed(name))
            / sum(periods[i].ordinary_steps for i in stretch)
            for stretch in stretches
        ]
        for name in ("wall_us", *_PHASES.values())
    }
    long_us = sum(period.long_us for period in periods)
    return series, long_us / max(long_us + sum(p.ordinary_us.get("wall_us", 0) for p in periods), 1)


def _summed(name: str) -> tuple[str, ...]:
    return (name, "forward_us") if name == "loop_us" else (name,)


def compare_runs(before: Side, after: Side) -> Diff:
    step = change_of("step", "step time", before.series["wall_us"], after.series["wall_us"])
    changes = [
        change_of("phase", phase, before.series[column], after.series[column])
        for phase, column in _PHASES.items()
    ]
    ranks = sorted(before.timelines.keys() & after.timelines.keys())
    for rank in ranks:
        changes += _functions(
            before.profile(rank), after.profile(rank), f", rank {rank}" * (len(ranks) > 1)
        )
    smallest = SMALLEST_SHARE * step.before_us
    changes = [c for c in changes if c.significant and abs(c.change_us) >= smallest]
    notes = ["A side has no stack samples, so functions are not compared."] * (not ranks)
    if max(before.long_share, after.long_share) >= 0.01:
        notes.append(
            "Long steps, such as those with an evaluation, are set apart. They took "
            f"{before.long_share:.0%} of the time before, and {after.long_share:.0%} after."
        )
    changes.sort(key=lambda change: -abs(change.change_us))
    notes += about_environments(before.environment, after.environment)
    found = Diff(VERSION, before.name, after.name, step, changes, notes)
    found.environment = differences(before.environment, after.environment)
    found.work = _other_work(before.work, after.work)
    old, new = (work.throughput(each.work, step.before_us) for each in (before, after))
    found.throughput = rates(old, new, step)
    for rank in sorted(before.timelines.keys() & after.timelines.keys())[:1]:
        earlier, later = (sampled_flame.of_a_run(each.profile(rank)) for each in (before, after))
        found.flames = {"samples": (earlier, later)}
    return found


def _other_work(before: list[Work], after: list[Work]) -> list[Difference]:
    if not before or not after:
        return []
    more, less = WorkChange(before, after), WorkChange(after, before)
    return [
        Difference(words, *(f"{count:,.0f}" for count in more.medians(name)))
        for name, words in _WORK.items()
        if more.has_grown(name) or less.has_grown(name)
    ]


def _functions(before: RunProfile, after: RunProfile, suffix: str) -> list[Change]:
    rows = [(g, g.before_us, g.after_us) for g in growth.between(before, after)]
    rows += [(g, g.after_us, g.before_us) for g in growth.between(after, before)]
    return [
        Change(
            kind="function",
            name=grown.name + suffix,
            before_us=round(old, 1),
            after_us=round(new, 1),
            change_us=round(new - old, 1),
            change_pct=round(100 * (new / old - 1), 2) if old else None,
            noise_us=round(grown.noise_us, 1),
            significant=grown.us > grown.noise_us,
        )
        for grown, old, new in rows
    ]
