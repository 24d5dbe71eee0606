"""Where a run's wall time went, and what changed on the way."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from math import ceil, inf
from pathlib import Path

import numpy as np
from msgspec import Struct

from stepscope.analysis import thresholds
from stepscope.analysis.ledger import wall
from stepscope.analysis.ledger.accounts import LONG_STEPS, UNKNOWN, Accounts
from stepscope.analysis.ledger.table import RUN, Row
from stepscope.analysis.ledger.wall import COMPILATION, STALLED, START_UP, TRAINING, part_name
from stepscope.analysis.metrics.flame import labels
from stepscope.analysis.metrics.run_timeline import RunTimeline
from stepscope.analysis.model.digest import DeviceStep, Digest, device_step
from stepscope.analysis.model.profile import Profile
from stepscope.analysis.read.run_record import RunRecord
from stepscope.analysis.read.step_log import StepTable
from stepscope.analysis.run import changes, slowdowns
from stepscope.analysis.run.changes import StepTimeChange, counted_work
from stepscope.analysis.run.slowdowns import TracedChange
from stepscope.classify import COMPUTE, Activity, Purpose, place, with_modules, without_ours
from stepscope.errors import StepscopeError
from stepscope.store import run_log
from stepscope.store.job_facts import Work
from stepscope.store.run_log import RunLog, SampleKind, quantile_us
from stepscope.store.samples import Frame
from stepscope.store.step_log import are_long
from stepscope.store.step_sources import BACKWARD_PASSES

# Earlier launches of the same job, and the time that was lost between them.


class Restart(Struct):
    # The launch that ended, and when it took its last step.
    run: str
    time: float
    # From then until the next launch had taken its first.
    lost_s: float
    # Steps that the next launch took again, where both know the job's own step numbers.
    repeated_steps: int | None


_MOST_RESTARTS = 20
# Other jobs may share the folder, so more launches than that are looked at.
_MOST_READ = 200


def _restarts_before(record: RunRecord) -> list[Restart]:
    """Lists the launches of the same program that ended before the next began, the oldest first."""
    if not record.timelines:
        return []
    later, found = record.timelines[0].header, list[Restart]()
    logs = sorted(run_log.paths(record.control).items(), reverse=True)
    earlier = [
        (run, paths) for run, paths in logs if run != record.run and run[:15] <= record.run[:15]
    ]
    for run, paths in earlier[:_MOST_READ]:
        if len(found) == _MOST_RESTARTS:
            break
        with suppress(OSError, StepscopeError):
            log = run_log.read(paths[min(paths)])
            last_step_at = max(
                [log.header.first_step_at, *(p.last_step_at or 0 for p in log.periods)]
            )
            if log.header.program == later.program and last_step_at <= later.started:
                lost_s = round(later.first_step_at - last_step_at, 3)
                found.insert(0, Restart(run, last_step_at, lost_s, _repeated(log, later)))
                later = log.header
    return found


def _repeated(log: RunLog, later: run_log.Header) -> int | None:
    first, resumed = log.header.first_global_step, later.first_global_step
    if first is None or not resumed:
        return None
    return max(first + sum(period.steps for period in log.periods) + 1 - resumed, 0)


_UNLIKE = 1.3
_STEPS_BEFORE = 30


class RunPart(Struct):
    name: str
    seconds: float
    # Of a pause: how often it came.
    count: int | None = None
    # "generation", "reward" or "weight_transfer", where that is known.
    purpose: str | None = None


class Run(Struct):
    name: str
    # Whose time is split: the rank with the most of it outside training, for which others wait.
    rank: int
    started: float
    wall_s: float
    steps: int
    # Of all steps.
    median_us: float | None
    p95_us: float | None
    parts: list[RunPart]
    changes: list[StepTimeChange]
    restarts: list[Restart] = []
    captures: list[str] = []
    # At its last pace.
    device: DeviceStep | None = None

    def share(self, name: str) -> float:
        return sum(part.seconds for part in self.parts if part.name == name) / (self.wall_s or 1)


@dataclass
class MeasuredRun:
    summary: Run
    folder: Path
    # The one whose time is split, and all that were read.
    timeline: RunTimeline | None
    timelines: list[RunTimeline]
    changes: list[TracedChange]
    notes: list[str]
    # The median of the steps just before the capture.
    before_the_capture_us: float | None
    accounts: Accounts | None = None
    # Those of the ledger that add up to the wall time.
    rows: list[Row] = field(default_factory=list)
    # The first step of the capture that is asked about.
    capture_step: int | None = None

    @property
    def pace(self) -> tuple[float, float, float | None]:
        """Gives the first step, the end and the step time of the capture's pace, or of the last."""
        at, changes = inf if self.capture_step is None else self.capture_step, self.summary.changes
        if last := next((change for change in reversed(changes) if change.step <= at), None):
            return last.gradual_until_step or last.step, last.until_step or inf, last.after_us
        if changes:
            return 0, changes[0].step, changes[0].before_us
        return 0, inf, self.summary.median_us

    @property
    def present_since(self) -> int:
        """Returns the step from which the present pace holds.

        A pace that the job has not caused counts by itself only once it is well known.
        """
        for traced in reversed(self.changes):
            step = traced.change.gradual_until_step or traced.change.step
            periods = self.timeline.periods_of(step, inf) if self.timeline else []
            is_known = (
                sum(period.sample_count for period in periods) >= thresholds.SAMPLES_OF_A_PACE
            )
            if is_known or not (traced.is_the_machines or traced.change.new_optimizer):
                return step
        return 0

    @property
    def work(self) -> list[Work]:
        return counted_work(self.timeline.log, *self.pace[:2]) if self.timeline else []

    @property
    def mean_step_us(self) -> float | None:
        """Returns the mean step at the present pace, with the long steps, such as those with a
        rollout.
        """
        periods = self.timeline.periods_of(*self.pace[:2]) if self.timeline else []
        steps = sum(period.ordinary_steps + period.long_steps for period in periods)
        us = sum(period.ordinary_us.get("wall_us", 0) + period.long_us for period in periods)
        return us / steps if steps else None

    @property
    def capture_is_not_typical(self) -> bool:
        then_us, usual_us = self.before_the_capture_us, self.summary.median_us
        return bool(then_us and usual_us and max(then_us / usual_us, usual_us / then_us) > _UNLIKE)


def measure(
    record: RunRecord, traces: list[Digest], mark: Callable[[Profile], None], *, has_hung: bool
) -> MeasuredRun | None:
    """Gives None for a run that has not stepped. `mark` tells what else is known of samples."""
    timelines, notes, timeline, accounts = record.timelines, list(record.notes), None, None
    if has_hung:
        timelines = [RunTimeline(each.log, has_hung=True) for each in timelines]
    if any(status.driver == BACKWARD_PASSES for status in record.statuses):
        notes.append("No optimizer steps in this job, so each backward pass counts as a step.")
    if timelines:
        for each in timelines:
            mark(each.profile)
        accounts = Accounts([each.profile for each in timelines], record.inference_loops)
        profile = wall.pausing_most(accounts)
        timeline = next(each for each in timelines if each.profile is profile)
        run = _from_samples(record, timeline, rows := wall.rows_of(accounts, profile))
        notes += _caveats(timeline, run)
    elif record.tables:
        run = _from_steps(record.run, *min(record.tables.items()))
        rows = [
            Row.exact(p.name.replace(" ", "_"), 1e6 * p.seconds, share_of=RUN) for p in run.parts
        ]
        notes.append("The run has no stack samples, so its start-up and its pauses have no names.")
    else:
        return None
    table, periods = record.tables.get(run.rank), timeline.periods if timeline else []
    if (blocks := changes.blocks_of(table, periods)) is not None:
        lacks_the_device = timeline is not None and timeline.lacks_the_device
        optimizers = [step for period in periods for step in period.new_optimizers]
        run.changes = changes.changes_in(
            blocks, table, optimizers, lacks_the_device=lacks_the_device
        )
    ranks = [each.rank for each in record.history.ranks] if record.history else [run.rank]
    traced = list(slowdowns.trace(run.changes, timelines, accounts, ranks))
    before_us = _median_before(record, traces[0]) if traces else None
    measured = MeasuredRun(run, record.control.path, timeline, timelines, traced, notes, before_us)
    measured.accounts, measured.rows = accounts, rows
    if timeline is not None:
        run.device = device_step(timeline.periods_of(measured.present_since, inf))
    return measured


def _median_before(record: RunRecord, digest: Digest) -> float | None:
    table, first = record.tables.get(digest.rank), digest.steps[0].step
    if table is None or first is None:
        return None
    before = (table.step < first) & (table.step >= first - _STEPS_BEFORE) & ~table.profiled
    return float(np.median(table["wall_us"][before])) if before.sum() >= _STEPS_BEFORE / 6 else None


def _from_samples(record: RunRecord, timeline: RunTimeline, rows: list[Row]) -> Run:
    header, periods, parts = timeline.header, timeline.periods, dict[str, RunPart]()
    for row in (each for each in rows if each.us >= 500 or each.kind in (wall.START_UP, TRAINING)):
        call = row.account.call if row.account else None
        purpose = call.purpose if call and call.purpose is not Purpose.EVALUATION else None
        name = wall.part_name(row)
        part = parts.setdefault(name, RunPart(name, 0, row.count, purpose and purpose.value))
        part.seconds = round(part.seconds + row.us / 1e6, 3)
    histograms = [period.histogram for period in periods]
    median_us, p95_us = (quantile_us(histograms, share) for share in (0.5, 0.95))
    return Run(
        name=record.run,
        rank=header.rank,
        started=header.started,
        wall_s=round(sum(row.us for row in rows) / 1e6, 3),
        steps=timeline.steps + 1,
        median_us=median_us and round(median_us),
        p95_us=p95_us and round(p95_us),
        parts=sorted(parts.values(), key=lambda part: -part.seconds),
        changes=[],
        restarts=_restarts_before(record),
        captures=sorted({c for each in record.timelines for p in each.periods for c in p.captures}),
    )


def _from_steps(name: str, rank: int, table: StepTable) -> Run:
    walls = table["wall_us"]
    long = are_long(walls) & ~table.profiled
    started = float(table.ended[0] - walls[0] / 1e6)
    wall_s = max(float(table.ended[-1]) - started, float(walls.sum()) / 1e6)
    ordered = np.sort(walls)
    share = float((walls[long] - np.median(walls)).clip(0).sum() / max(walls.sum(), 1))
    parts = [RunPart(TRAINING, round((1 - share) * wall_s, 3))]
    if share:
        parts.append(
            RunPart(LONG_STEPS.replace("_", " "), round(share * wall_s, 3), int(long.sum()))
        )
    median_us, p95_us = (float(ordered[ceil(q * len(walls)) - 1]) for q in (0.5, 0.95))
    steps = int(table.step[-1]) + 1
    return Run(name, rank, round(started, 3), round(wall_s, 3), steps, median_us, p95_us, parts, [])


def _caveats(timeline: RunTimeline, run: Run) -> list[str]:
    header, notes = timeline.header, []
    if header.caveat:
        notes.append(f"On rank {header.rank}, {header.caveat}.")
    if timeline.lacks_the_device:
        notes.append(
            "The watch did not time the device, so the run's steps and samples are the host's, "
            "which may run ahead. A capture sees the device."
        )
    if len(run.restarts) == _MOST_RESTARTS:
        notes.append(f"Only the last {_MOST_RESTARTS} restarts are listed.")
    return notes


# A run over the clock, for the page: its parts and its stacks in each stretch of time.


_PHASES = {
    activity: activity.phase.replace("_", " ")
    for activity in (Activity.LOADER, *COMPUTE, Activity.COMMUNICATION)
}
_OTHER, _TRAINING_THREAD = "other", "Training thread"
_UNSAMPLED = "Before the first model, with no samples"


class Stretch(Struct, array_like=True):
    start: float
    end: float
    first_step: int
    median_us: float | None
    # By the chart's layers, and by its stacks.
    seconds: list[float]
    stacks: list[tuple[int, int]]


class RunChart(Struct):
    layers: list[str]
    labels: list[str]
    # Indices of labels, the outermost first.
    stacks: list[list[int]]
    stretches: list[Stretch]


def chart(timeline: RunTimeline, rows: Sequence[Row], stalled_in: Sequence[Frame]) -> RunChart:
    named = [row for row in rows if row.kind not in (TRAINING, UNKNOWN)]
    layers = list(dict.fromkeys([*_PHASES.values(), _OTHER, *map(part_name, named), START_UP]))
    parts = {sample: row.name for row in named if row.account for sample in row.account.samples}
    numbers: dict[str, int] = {}
    stacks: dict[tuple[int, ...], int] = {}
    places = {}

    def number_of(*names: str) -> int:
        path = tuple(numbers.setdefault(name, len(numbers)) for name in names)
        return stacks.setdefault(path, len(stacks))

    for key, sample in timeline.profile.by_key.items():
        if key[1] == SampleKind.GIL_HOLDER:
            continue
        thread = "DataLoader workers" if key[1] == SampleKind.WORKER else _TRAINING_THREAD
        layer = parts.get(sample) or _PHASES.get(sample.activity, _OTHER)
        if key[1] == SampleKind.START_UP:
            compiles = sample.activity is Activity.COMPILATION and COMPILATION in layers
            layer = COMPILATION if compiles else START_UP
        index = None if key[1] == SampleKind.WORKER else layers.index(layer)
        places[key] = index, number_of(thread, *labels(sample.stack))
    header, before = timeline.header, [0.0] * len(layers)
    before[layers.index(START_UP)] = round(header.sampled_from - header.started, 3)
    imports = header.before_the_model.imports if header.before_the_model else []
    noted = [
        (number_of(_TRAINING_THREAD, _UNSAMPLED, f"import at {place(line)}"), round(1e6 * seconds))
        for line, seconds in imports
    ]
    rest_us = round(1e6 * sum(before)) - sum(us for _, us in noted)
    noted.append((number_of(_TRAINING_THREAD, _UNSAMPLED), max(rest_us, 0)))
    stretches = [Stretch(header.started, header.sampled_from, 0, None, before, noted)]
    for period in timeline.periods:
        seconds, by_stack = [0.0] * len(layers), defaultdict[int, int](int)
        for node, kind, state, us in period.samples:
            if (found := places.get((node, kind, state))) is not None:
                by_stack[found[1]] += us
                if isinstance(found[0], int):
                    seconds[found[0]] += us / 1e6
        median_us = quantile_us([period.histogram], 0.5)
        seconds = [round(each, 3) for each in seconds]
        stretches.append(
            Stretch(
                period.start, period.end, period.first_step, median_us, seconds, [*by_stack.items()]
            )
        )
    if STALLED in layers:
        last, seconds = (
            stretches[-1],
            [(timeline.stalled_s if n == STALLED else 0.0) for n in layers],
        )
        end = last.end + timeline.stalled_s
        stack = labels(without_ours(with_modules(stalled_in))) or ["(no stack on record)"]
        stood = [(number_of(_TRAINING_THREAD, *stack), round(1e6 * timeline.stalled_s))]
        stretches.append(Stretch(last.end, end, timeline.steps + 1, None, seconds, stood))
    return RunChart(layers, list(numbers), list(map(list, stacks)), stretches)
