"""What changed between the launches of two programs, or between two ranges of one run's steps."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import inf
from pathlib import Path

import numpy as np

from stepscope.analysis import significance
from stepscope.analysis.diff import Change, Diff, change_of, other_work, started, worth_listing
from stepscope.analysis.ledger import marks
from stepscope.analysis.ledger.accounts import Account, Accounts
from stepscope.analysis.ledger.shares import HostStep
from stepscope.analysis.metrics import flame, workers
from stepscope.analysis.metrics.run_timeline import RunTimeline, cpu_use_in
from stepscope.analysis.model.digest import Flame, device_step
from stepscope.analysis.model.profile import Sample, no_core_share
from stepscope.analysis.model.spans import Array
from stepscope.analysis.read import run_record
from stepscope.analysis.read.run_record import RunRecord
from stepscope.analysis.run.changes import counted_work
from stepscope.analysis.significance import LaunchTimes, by_launch
from stepscope.analysis.thresholds import STRETCHES
from stepscope.errors import StepscopeError
from stepscope.store.job_facts import Work
from stepscope.store.step_log import TIMES, are_long

Steps = tuple[int, int]
Series = dict[str, Array]
_PHASES = {
    "data_loading": ("data_us",),
    # Their sum is measured, but the split is an estimate.
    "loop_and_forward": ("loop_us", "forward_us"),
    "backward": ("backward_us",),
    "optimizer": ("optimizer_us",),
    "garbage_collection": ("gc_us",),
}
_WARM_UP_STEPS = 5
# Of a step.
_NOTABLE = 0.02


@dataclass
class RunSteps:
    """Some or all of the steps of one launch."""

    name: str
    record: RunRecord
    steps: tuple[float, float]
    # By the step log's names: the mean of each stretch.
    series: Series
    # The same with the long steps.
    whole_series: Series

    @property
    def work(self) -> list[Work]:
        return [
            w for each in self.record.timelines[:1] for w in counted_work(each.log, *self.steps)
        ]

    @cached_property
    def launch(self) -> LaunchTimes:
        return self._launch(self.series)

    @cached_property
    def whole_launch(self) -> LaunchTimes:
        return self._launch(self.whole_series)

    def _launch(self, series: Series) -> LaunchTimes:
        wall, on_a_core = series["wall_us"], series["cpu_us"]
        periods = [p for each in self.record.timelines[:1] for p in each.periods_of(*self.steps)]
        share, device = no_core_share(cpu_use_in(periods)), device_step(periods)
        waits = np.minimum(on_a_core * share / (1 - share), np.maximum(wall - on_a_core, 0))
        # A device works on while its host waits.
        waits = np.minimum(waits, device.most_idle_us()) if device else waits
        found = LaunchTimes(wall - waits, series["backward_cpu_us"], no_core_us=float(waits.mean()))
        found.on_a_core = min(float(on_a_core.mean() / (found.own_us.mean() or 1)), 1)
        blocked_us = (1 - found.on_a_core) * float(found.own_us.mean())
        found.doubt_us = min(blocked_us, 4 * float(on_a_core.mean()) * share / (1 - share))
        found.busy = 1 - device.most_idle_us() / device.step_us if device else None
        found.started = min((each.header.started for each in self.record.timelines), default=0)
        return found

    @cached_property
    def hosts(self) -> list[tuple[HostStep, list[int]]]:
        """Gives each sampled rank's step, with its blocks of these steps."""
        timelines: list[RunTimeline] = self.record.timelines
        for each in timelines:
            marks.apply(each.profile, {}, (), has_peers=len(timelines) > 1)
        accounts = Accounts([each.profile for each in timelines], self.record.inference_loops)
        return [(HostStep(accounts, t.header.rank), t.within(*self.steps)) for t in timelines]


def side(path: Path, run: str | None, steps: Steps | None) -> RunSteps:
    if (found := run_record.in_control_folder(path, run) or run_record.of_a_capture(path)) is None:
        raise StepscopeError(f"{path} holds no step log.")
    first, end = (steps[0], steps[1] + 1) if steps else (0, inf)
    name = f"run {found.run}" + (f", steps {steps[0]}-{steps[1]}" if steps else "")
    series, whole = _from_the_step_log(found, first, end) or _from_periods(found, first, end)
    if not len(series["wall_us"]):
        raise StepscopeError(f"There are no such steps in {name}.")
    return RunSteps(name, found, (first, end), series, whole)


def _from_the_step_log(found: RunRecord, first: float, end: float) -> tuple[Series, Series] | None:
    if not found.tables:
        return None
    table = found.tables[min(found.tables)]
    logged_from = found.timelines[0].periods[0].first_step if found.timelines else table.step[0]
    if table.step[0] > max(first, logged_from + _WARM_UP_STEPS):
        return None
    chosen = np.flatnonzero((table.step >= first) & (table.step < end) & ~table.profiled)
    if len(chosen) > 4 * _WARM_UP_STEPS:
        chosen = chosen[chosen >= _WARM_UP_STEPS]
    ordinary, whole = (
        {name: significance.stretches(table[name][rows]) for name in TIMES}
        for rows in (chosen[~are_long(table["wall_us"][chosen])], chosen)
    )
    return ordinary, whole


def _from_periods(found: RunRecord, first: float, end: float) -> tuple[Series, Series]:
    periods = [
        period
        for timeline in found.timelines[:1]
        for period in timeline.periods
        if period.ordinary_steps
        and first < period.first_step + period.steps
        and period.first_step < end
    ]
    stretches = [s for s in np.array_split(np.arange(len(periods)), STRETCHES) if len(s)]
    steps = np.array([sum(periods[i].ordinary_steps for i in each) for each in stretches])
    series = {
        name: np.array([sum(periods[i].ordinary_us.get(name, 0) for i in s) for s in stretches])
        / steps
        for name in TIMES
    }
    long_us, long_steps = (
        np.array([sum(getattr(periods[i], name) for i in each) for each in stretches])
        for name in ("long_us", "long_steps")
    )
    return series, series | {
        "wall_us": (series["wall_us"] * steps + long_us) / (steps + long_steps)
    }


def compare_runs(before: Sequence[RunSteps], after: Sequence[RunSteps]) -> Diff:
    sides = before, after
    works = [[count for launch in each for count in launch.work] for each in sides]
    environments = [min(s[-1].record.environments.items(), default=(0, {}))[1] for s in sides]
    names = [each[0].name if len(each) == 1 else f"{len(each)} launches" for each in sides]
    about = works, environments, other_work(*works)
    found = started(names, [[run.launch for run in each] for each in sides], *about)
    whole = started(names, [[run.whole_launch for run in each] for each in sides], *about)

    def times(launches: Sequence[RunSteps], columns: Sequence[str]) -> Array:
        # The wait for a core is taken out of each phase alike.
        own = [
            np.sum([e.series[c] for c in columns], axis=0) * e.launch.own_us / e.series["wall_us"]
            for e in launches
        ]
        return by_launch(own)

    changes = [change_of("phase", p, times(before, c), times(after, c)) for p, c in _PHASES.items()]
    found.clock = "host" if before[0].launch.busy is None else "device"
    if all(launch.record.timelines for each in sides for launch in each):
        changes += _functions(before, after, found.step)
        found.flames = {
            "samples": (_flame(before, found.step.before_us), _flame(after, found.step.after_us))
        }
    else:
        found.notes.append("A side has no stack samples, so functions are not compared.")
    found.changes = worth_listing(changes, found.step)
    _add_the_long_steps(found, whole)
    return found


def _add_the_long_steps(found: Diff, whole: Diff) -> None:
    # They are noisier than the others, so they decide only where they show more of a slowdown.
    ordinary, with_them = found.slower_pct, whole.slower_pct
    added = [
        max(getattr(whole.step, side) / (getattr(found.step, side) or 1) - 1, 0)
        for side in ("before_us", "after_us")
    ]
    they_decide = (with_them.low or 0) > max(ordinary.low or 0, 0)
    they_decide &= with_them.least > ordinary.least + 100 * _NOTABLE
    if they_decide:
        found.step, found.slower_pct, found.throughput = whole.step, with_them, whole.throughput
    elif ordinary.high is not None and with_them.high is not None:
        ordinary.high = max(ordinary.high, with_them.high)
    if max(added) >= _NOTABLE:
        how = "count in the step time, but not in the tables" if they_decide else "are set apart"
        found.notes.append(
            f"Long steps, such as those with an evaluation, {how}. They added {added[0]:.0%} to a "
            f"mean step before, and {added[1]:.0%} after."
        )


def _functions(before: Sequence[RunSteps], after: Sequence[RunSteps], step: Change) -> list[Change]:
    """Gives the rows of the ledger. They are matched by name, since lines move between versions."""
    names: dict[object, str] = {}
    shares: list[defaultdict[object, float]] = [defaultdict(float), defaultdict(float)]
    counts = [0.0, 0.0]
    for index, launches in enumerate((before, after)):
        hosts = [pair for launch in launches for pair in launch.hosts]
        for host, blocks in hosts:
            counts[index] += host.count(blocks)
            for account in host.accounts:
                key, name = _named(account, host)
                names[key] = name
                shares[index][key] += host.share(account, blocks) / len(hosts)
    found, steps_us = [], (step.before_us, step.after_us)
    for key, name in names.items() if all(counts) else ():
        # A sample more on each side keeps a share of nothing from being certain.
        parts = [
            (each[key] * count + 1) / (count + 2)
            for each, count in zip(shares, counts, strict=True)
        ]
        variance = sum(
            us**2 * p * (1 - p) / n for us, p, n in zip(steps_us, parts, counts, strict=True)
        )
        old, new = (each[key] * us for each, us in zip(shares, steps_us, strict=True))
        found.append(Change.of("function", name, old, new, significance.listed_noise(variance)))
    return found


def _named(account: Account, host: HostStep) -> tuple[object, str]:
    owner = account.owner
    if account.kind == "data_loading" and owner is None:
        owner = workers.maker_of_batches(account.by_rank[host.profile.rank], host.profile)
        return account.kind, owner.name
    if owner is None or not owner.where:
        return account.kind, account.name
    return (owner.where[0].file, owner.where[0].function), owner.name


def _flame(launches: Sequence[RunSteps], step_us: float) -> Flame:
    samples = [
        Sample(s.stack, s.state, s.activity, 0, 0, s.us * s.share_within(blocks))
        for launch in launches
        for host, blocks in launch.hosts[:1]
        for s in host.profile.samples
        if not s.is_long
    ]
    return flame.from_samples_of_a_step([sample for sample in samples if sample.us], step_us)
