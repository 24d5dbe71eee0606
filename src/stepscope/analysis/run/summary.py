"""Where a run's wall time went, and what changed on the way."""

from dataclasses import dataclass
from math import ceil, inf
from pathlib import Path

import numpy as np
from msgspec import Struct

from stepscope import classify
from stepscope.analysis.metrics.run_timeline import RunTimeline
from stepscope.analysis.model.device_step import DeviceStep, device_step
from stepscope.analysis.model.digest import Digest
from stepscope.analysis.model.profile import total_us
from stepscope.analysis.model.run_parts import START_UP, TRAINING
from stepscope.analysis.readers.run_record import Record
from stepscope.analysis.readers.step_log import StepTable
from stepscope.analysis.run import changes, growth, restarts, slowdowns, work
from stepscope.analysis.run.changes import Change
from stepscope.analysis.run.restarts import Restart
from stepscope.analysis.run.slowdowns import TracedChange
from stepscope.analysis.run.work import Throughput
from stepscope.store.run_log import Kind, quantile_us
from stepscope.store.step_log import are_long
from stepscope.store.step_sources import BACKWARD_PASSES

LONG_STEPS = "long steps"
# A smaller pause counts as training, unless it was seen this often: one sample proves little.
_SMALLEST_SHARE, _FEWEST_SAMPLES = 0.005, 20
_SMALL_PART = 0.6
_UNLIKE = 1.3
_STEPS_BEFORE = 30


class Part(Struct):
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
    parts: list[Part]
    changes: list[Change]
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
    def lost_before_the_capture_us(self) -> float:
        """Gives how much slower than at its best the run was by then, if that is much."""
        step, changes, then_us = self.capture_step or 0, self.summary.changes, self.pace[2] or 0
        best_us = min((each.before_us for each in changes if each.step <= step), default=inf)
        return then_us - best_us if then_us > _UNLIKE * best_us else 0

    @property
    def throughput(self) -> Throughput | None:
        first, end, step_us = self.pace
        counts = work.counted(self.timeline.log, first, end) if self.timeline else []
        return work.throughput(counts, step_us)

    @property
    def training_share(self) -> float:
        return self.summary.share(TRAINING) / ((1 - self.summary.share(START_UP)) or 1)

    @property
    def is_mostly_pauses(self) -> bool:
        return self.training_share < _SMALL_PART

    @property
    def capture_is_not_typical(self) -> bool:
        then_us, usual_us = self.before_the_capture_us, self.summary.median_us
        return bool(then_us and usual_us and max(then_us / usual_us, usual_us / then_us) > _UNLIKE)

    @property
    def capture_came_in_quicker_steps(self) -> bool:
        then_us, usual_us = self.before_the_capture_us, self.summary.median_us
        return bool(then_us and usual_us and usual_us / then_us > _UNLIKE)


def measure(record: Record, traces: list[Digest], *, has_hung: bool) -> MeasuredRun | None:
    """Gives None for a run that has not stepped."""
    timelines, notes = record.timelines, list(record.notes)
    if has_hung:
        timelines = [
            RunTimeline(each.log, has_hung=True, role_waits=each.role_waits) for each in timelines
        ]
    if any(status.driver == BACKWARD_PASSES for status in record.statuses):
        notes.append("No optimizer steps in this job, so each backward pass counts as a step.")
    if timeline := max(timelines, key=_holds_others_up, default=None):
        run = _from_samples(record, timeline)
        notes += _caveats(timeline, run)
    elif record.tables:
        run = _from_steps(record.run, *min(record.tables.items()))
        notes.append("The run has no stack samples, so its start-up and its pauses have no names.")
    else:
        return None
    table = record.tables.get(run.rank)
    if (blocks := changes.blocks_of(table, timeline.periods if timeline else [])) is not None:
        lacks_the_device = timeline is not None and timeline.lacks_the_device
        run.changes = changes.changes_in(blocks, table, lacks_the_device=lacks_the_device)
    ranks = [each.rank for each in record.history.ranks] if record.history else [run.rank]
    traced = list(slowdowns.trace(run.changes, timelines, ranks))
    if timeline is not None:
        since = max((change.step for change in run.changes), default=0)
        run.device = device_step(growth.periods_of(timeline, since, inf))
    before_us = _median_before(record, traces[0]) if traces else None
    return MeasuredRun(run, record.control.path, timeline, timelines, traced, notes, before_us)


def _median_before(record: Record, digest: Digest) -> float | None:
    table, first = record.tables.get(digest.rank), digest.steps[0].step
    if table is None or first is None:
        return None
    before = (table.step < first) & (table.step >= first - _STEPS_BEFORE) & ~table.profiled
    return float(np.median(table["wall_us"][before])) if before.sum() >= _STEPS_BEFORE / 6 else None


def _holds_others_up(timeline: RunTimeline) -> tuple[float, float, int]:
    """Prefers the rank with the most pauses, then the one that waits least in its long steps."""
    working = (p for p in timeline.pauses if p.function and classify.package(p.function) != "torch")
    paused_s = sum(timeline.seconds_by_part[pause.name] for pause in working)
    waits = (s for s in timeline.of_kind(Kind.LONG_STEP) if classify.may_wait_for_ranks(s.stack))
    waiting = total_us(waits) / 1e6 / (sum(timeline.seconds_by_part.values()) or 1)
    return round(paused_s), -round(waiting, 1), -timeline.header.rank


def _from_samples(record: Record, timeline: RunTimeline) -> Run:
    seconds = timeline.seconds_by_part
    header, periods, wall_s = timeline.header, timeline.periods, sum(seconds.values())
    counts = {pause.name: timeline.count(pause) for pause in timeline.pauses}
    each_sample_s = wall_s / (sum(period.sample_count for period in periods) or 1)
    least_s = min(_SMALLEST_SHARE * wall_s, _FEWEST_SAMPLES * each_sample_s)
    kept = {name: s for name, s in seconds.items() if s >= least_s or name in (START_UP, TRAINING)}
    kept[TRAINING] += wall_s - sum(kept.values())
    if long_s := sum(lost_s for _, lost_s in timeline.long_step_excess):
        kept[TRAINING], kept[LONG_STEPS] = kept[TRAINING] - long_s, long_s
        counts[LONG_STEPS] = sum(period.long_steps for period in periods)
    purposes = {pause.name: pause.purpose.value for pause in timeline.pauses if pause.purpose}
    parts = [Part(n, round(s, 3), counts.get(n), purposes.get(n)) for n, s in kept.items()]
    histograms = [period.histogram for period in periods]
    median_us, p95_us = (quantile_us(histograms, share) for share in (0.5, 0.95))
    return Run(
        name=record.run,
        rank=header.rank,
        started=header.started,
        wall_s=round(wall_s, 3),
        steps=timeline.steps + 1,
        median_us=median_us and round(median_us),
        p95_us=p95_us and round(p95_us),
        parts=sorted(parts, key=lambda part: -part.seconds),
        changes=[],
        restarts=restarts.before(record),
        captures=sorted({c for each in record.timelines for p in each.periods for c in p.captures}),
    )


def _from_steps(name: str, rank: int, table: StepTable) -> Run:
    walls = table["wall_us"]
    long = are_long(walls) & ~table.profiled
    started = float(table.ended[0] - walls[0] / 1e6)
    wall_s = max(float(table.ended[-1]) - started, float(walls.sum()) / 1e6)
    ordered = np.sort(walls)
    share = float((walls[long] - np.median(walls)).clip(0).sum() / max(walls.sum(), 1))
    parts = [Part(TRAINING, round((1 - share) * wall_s, 3))]
    parts += [Part(LONG_STEPS, round(share * wall_s, 3), int(long.sum()))] * bool(share)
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
    if len(run.restarts) == restarts.MOST:
        notes.append(f"Only the last {restarts.MOST} restarts are listed.")
    return notes
