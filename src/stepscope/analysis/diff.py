"""What got slower or faster between two reports, beyond the noise from step to step."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from math import hypot, sqrt
from statistics import fmean, variance
from typing import Any, Literal

import msgspec
from msgspec import Struct

from stepscope.analysis.across import changes as communication
from stepscope.analysis.metrics import flame
from stepscope.analysis.metrics.operators import MOST_OPERATORS
from stepscope.analysis.model.digest import PHASES, Digest, Flame, Operator, Step
from stepscope.analysis.model.environment import Difference, Environment, differences
from stepscope.analysis.report import Report
from stepscope.analysis.run.work import Throughput
from stepscope.base.units import counted
from stepscope.errors import StepscopeError

VERSION = 1
# Student's t for a two-sided 95% interval, by degrees of freedom.
_T = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23, 2.20, 2.18, 2.16, 2.14, 2.13)
# Among hundreds of operators, some would pass the test by chance; those are small.
SMALLEST_SHARE = 0.005
_OTHER_COUNT = 1.2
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
    environment: list[Difference] = []
    # The operators that only one side has, or that it calls more often or with other shapes.
    work: list[Difference] = []
    throughput: list[Rate] = []
    # For the page only: a mean step before and after, by "samples" and by the trace's "flame".
    flames: dict[str, tuple[Flame, Flame]] = {}

    def to_dict(self) -> dict[str, Any]:
        return {key: value for key, value in msgspec.to_builtins(self).items() if key != "flames"}

    def slower_than(self, percent: float) -> bool:
        """Tells whether the step got slower by more than this, and by more than the noise."""
        return self.step.significant and (self.step.change_pct or 0) > percent

    def verdict(self, percent: float) -> Literal["slower", "within", "inconclusive"]:
        """It is "within" only if the step is no more than this slower, even with all the noise."""
        step = self.step
        if self.slower_than(percent):
            return "slower"
        is_certain = step.noise_us is not None
        within = step.change_us + (step.noise_us or 0) <= step.before_us * percent / 100
        return "within" if is_certain and within else "inconclusive"


def compare(before: Report, after: Report) -> Diff:
    for report in (before, after):
        if not report.ranks:
            raise StepscopeError(f"{report.path} holds no trace to compare.")
    step = change_of(
        "step", "step time", *(_steps(r, lambda s: s.duration_us) for r in (before, after))
    )
    changes = []
    for kind, series in _SERIES.items():
        old, new = series(before), series(after)
        if old and new:
            never = [0.0] * len(next(iter(old.values()))), [0.0] * len(next(iter(new.values())))
            for name in old | new:
                changes.append(
                    change_of(kind, name, old.get(name, never[0]), new.get(name, never[1]))
                )
    smallest = SMALLEST_SHARE * step.before_us
    changes = [c for c in changes if c.significant and abs(c.change_us) >= smallest]
    notes = [*before.problems, *after.problems]
    if step.noise_us is None:
        notes.append("With one step on each side the noise is unknown, so every change is listed.")
    if before.ranks[0].has_operators != after.ranks[0].has_operators:
        notes.append("Only one side recorded operators, which itself slows a step down.")
    for side, report in (("before", before), ("after", after)):
        if apart := _set_apart(report):
            notes.append(
                f"Set apart, for doing more than training: {counted(len(apart), 'step')} {side}."
            )
    notes += communication.notes(before.ranks[0], after.ranks[0])
    changes.sort(key=lambda change: -abs(change.change_us))
    notes += about_environments(before.environment, after.environment)
    found = Diff(VERSION, before.path, after.path, step, changes, notes)
    found.environment = differences(before.environment, after.environment)
    found.work = list(_other_work(before, after))
    found.throughput = rates(before.throughput, after.throughput, step)
    earlier, later = _flames(before), _flames(after)
    found.flames = {name: (earlier[name], later[name]) for name in earlier if name in later}
    return found


def _flames(report: Report) -> dict[str, Flame]:
    found = {
        "samples": [digest.sampled.flame for digest in report.ranks if digest.sampled],
        "flame": [flame.scaled(digest.flame, 1 / len(digest.steps)) for digest in report.ranks],
    }
    return {name: flame.mean(flames) for name, flames in found.items() if flames}


def about_environments(before: Environment, after: Environment) -> list[str]:
    if bool(before) == bool(after):
        return []
    return ["Only one side has its environment on record, so that is not compared."]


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


def _other_work(before: Report, after: Report) -> Iterator[Difference]:
    """Lists the costliest first. A digest may lack cheap operators, which would then seem new."""
    old, new = (
        {each.name: each for each in report.operators if each.kind == "operator"}
        for report in (before, after)
    )
    is_whole = max(len(old), len(new)) < MOST_OPERATORS
    costs = {
        name: max(side[name].total_us_per_step for side in (old, new) if name in side)
        for name in (old | new if old and new else ())
    }
    for name in sorted(costs, key=lambda name: -costs[name]):
        first, second = old.get(name), new.get(name)
        calls = [each.calls_per_step if each else 0 for each in (first, second)]
        counts = is_whole or costs[name] > SMALLEST_SHARE * before.step_us
        if counts and max(calls) > _OTHER_COUNT * min(calls):
            yield Difference(f"{name}, calls", *(f"{count:.4g}" for count in calls))
        if first and second and first.shapes and second.shapes and first.shapes != second.shapes:
            shapes = [_shapes_of(report, name) for report in (before, after)]
            if first.shapes not in shapes[1] or second.shapes not in shapes[0]:
                yield Difference(f"{name}, shapes", first.shapes, second.shapes)


def _shapes_of(report: Report, name: str) -> set[str]:
    operators = (each for digest in report.ranks for each in digest.operators if each.name == name)
    return {part.name for operator in operators for part in operator.shapes}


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
                rows[operator.name].append(_ordinary(apart, digest, operator.self_by_step_us))
        return {name: _over_ranks(each, len(report.ranks)) for name, each in rows.items()}

    return series


_SERIES: dict[str, Callable[[Report], Series]] = {
    "phase": _phases,
    "device": _device,
    "collective": lambda report: communication.series(report.ranks),
    "operator": _operators(lambda digest: digest.operators),
    "kernel": _operators(lambda digest: digest.kernels),
}


def change_of(kind: str, name: str, before: list[float], after: list[float]) -> Change:
    old, new, noise = fmean(before), fmean(after), _noise(before, after)
    return Change(
        kind=kind,
        name=name,
        before_us=round(old, 3),
        after_us=round(new, 3),
        change_us=round(new - old, 3),
        change_pct=round(100 * (new / old - 1), 2) if old else None,
        noise_us=None if noise is None else round(noise, 3),
        significant=abs(new - old) > (noise or 0),
    )


def _noise(before: list[float], after: list[float]) -> float | None:
    """Gives Student's two-sample interval. The pooled variance lets a side have a single step."""
    freedom = len(before) + len(after) - 2
    if not freedom:
        return None
    squares = sum(variance(side) * (len(side) - 1) for side in (before, after) if len(side) > 1)
    t = _T[freedom - 1] if freedom <= len(_T) else 1.96 + 2.6 / freedom
    return t * sqrt(squares / freedom * (1 / len(before) + 1 / len(after)))
