"""Where a run's wall time went, and what changed on the way."""

from math import ceil

import numpy as np
from msgspec import Struct

from stepscope.analysis.findings import registry
from stepscope.analysis.findings.rule import Finding
from stepscope.analysis.findings.straggler import about_moving
from stepscope.analysis.history import StepTable
from stepscope.analysis.metrics import stragglers
from stepscope.analysis.run import findings, pace, restarts
from stepscope.analysis.run.pace import Change
from stepscope.analysis.run.record import Record
from stepscope.analysis.run.restarts import Restart
from stepscope.analysis.run.timeline import START_UP, TRAINING, RunTimeline
from stepscope.store.run_log import quantile_us
from stepscope.store.step_log import OWN_WORK, are_long

# A smaller pause counts as training, unless it was seen this often: one sample proves little.
_SMALLEST_SHARE, _FEWEST_SAMPLES = 0.005, 20
_MOST_CHANGE_FINDINGS = 5
_STEPS_COMPARED = 500


class Part(Struct):
    name: str
    seconds: float
    # Of a pause: how often it came.
    count: int | None = None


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

    def share(self, name: str) -> float:
        return sum(part.seconds for part in self.parts if part.name == name) / (self.wall_s or 1)


def judge(record: Record) -> tuple[Run, list[Finding], list[str]]:
    """Also returns the findings, and notes."""
    timelines, notes = record.timelines, list(record.notes)
    splits = [(each.seconds_by_part(), each) for each in timelines]
    found: list[Finding] = []
    if splits:
        seconds, timeline = max(splits, key=lambda split: _named_pauses_s(*split))
        run = _from_samples(record, timeline, seconds)
        found += findings.about_pauses(timeline, seconds)
        found += findings.about_long_steps(timeline, run.wall_s)
        notes += _caveats(timeline, run)
    else:
        run = _from_steps(record.run, *min(record.tables.items()))
        notes.append("The run has no stack samples, so its start-up and its pauses have no names.")
    periods = next((each.periods for each in timelines if each.header.rank == run.rank), [])
    table = record.tables.get(run.rank)
    if (blocks := pace.blocks_of(table, periods)) is not None:
        run.changes = pace.changes_in(blocks, table)
    ranks = [each.rank for each in record.history.ranks] if record.history else [run.rank]
    changes = registry.by_saving(findings.about_changes(run.changes, timelines, ranks, run.steps))
    if len(changes) > _MOST_CHANGE_FINDINGS:
        notes.append(
            f"Of {len(changes)} changes of pace, the {_MOST_CHANGE_FINDINGS} largest are findings."
        )
    found += changes[:_MOST_CHANGE_FINDINGS]
    found += filter(None, [_moving_imbalance(record)])
    if timelines:
        steady = findings.about_ordinary_steps(
            timelines, run.changes[-1].step if run.changes else 0
        )
        told = {finding.where[0].function: finding for finding in changes if finding.where}
        for finding in steady:
            same = told.get(finding.where[0].function) if finding.where else None
            if same is None or same.kind != "slowdown":
                found.append(finding)
            else:
                same.remedy += f" {finding.remedy}"
    return run, registry.by_saving(found), notes


def _moving_imbalance(record: Record) -> Finding | None:
    by_rank = []
    for table in record.tables.values():
        rows = np.flatnonzero(~table.profiled)[-_STEPS_COMPARED:]
        work = sum(table[name][rows] for name in OWN_WORK)
        pairs = np.column_stack((table["wall_us"][rows], work)).tolist()
        by_rank.append(dict(zip(table.step[rows].tolist(), pairs, strict=True)))
    moving = stragglers.moving(by_rank)
    return None if moving is None else about_moving(moving)


def _named_pauses_s(seconds: dict[str, float], timeline: RunTimeline) -> tuple[float, int]:
    working = (p for p in timeline.pauses if not p.name.startswith("torch.") and p.function)
    return round(sum(seconds[pause.name] for pause in working)), -timeline.header.rank


def _from_samples(record: Record, timeline: RunTimeline, seconds: dict[str, float]) -> Run:
    header, periods, wall_s = timeline.header, timeline.periods, sum(seconds.values())
    counts = {pause.name: timeline.count(pause) for pause in timeline.pauses}
    each_sample_s = wall_s / (sum(period.sample_count for period in periods) or 1)
    least_s = min(_SMALLEST_SHARE * wall_s, _FEWEST_SAMPLES * each_sample_s)
    kept = {name: s for name, s in seconds.items() if s >= least_s or name in (START_UP, TRAINING)}
    kept[TRAINING] += wall_s - sum(kept.values())
    parts = [Part(name, round(s, 3), counts.get(name)) for name, s in kept.items()]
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
    wall_s, ordered = (
        max(float(table.ended[-1]) - started, float(walls.sum()) / 1e6),
        np.sort(walls),
    )
    share = float((walls[long] - np.median(walls)).clip(0).sum() / max(walls.sum(), 1))
    parts = [Part(TRAINING, round((1 - share) * wall_s, 3))]
    parts += [Part("long steps", round(share * wall_s, 3), int(long.sum()))] * bool(share)
    median_us, p95_us = (float(ordered[ceil(q * len(walls)) - 1]) for q in (0.5, 0.95))
    steps = int(table.step[-1]) + 1
    return Run(name, rank, round(started, 3), round(wall_s, 3), steps, median_us, p95_us, parts, [])


def _caveats(timeline: RunTimeline, run: Run) -> list[str]:
    header, notes = timeline.header, []
    if header.caveat:
        notes.append(f"On rank {header.rank}, {header.caveat}.")
    if header.settings and header.settings.device != "CPU":
        notes.append(
            "The run's samples are the host's. Time in which the device was busy anyway is no "
            "saving; a capture tells."
        )
    if len(run.restarts) == restarts.MOST:
        notes.append(f"Only the last {restarts.MOST} restarts are listed.")
    return notes
