"""What the step log of a run says."""

from array import array
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from msgspec import Struct

from stepscope.analysis.metrics import stragglers
from stepscope.analysis.metrics.stragglers import Straggler
from stepscope.analysis.model.spans import Array
from stepscope.analysis.read import numerics
from stepscope.analysis.read.numerics import Curve
from stepscope.store import step_log, step_sources
from stepscope.store.control import ControlFolder
from stepscope.store.step_log import COLUMNS, PACED_COLUMNS, SampledStack

_MOST_BYTES = 72 << 20
_MOST_POINTS = 400
_MOST_POINTS_IN_ALL = 30_000
_MOST_EVENTS = 200
_RECENT = 200
_UNREAD_STEPS, _UNREAD_S = 5, 5.0


class Event(Struct):
    kind: str
    step: int
    ranks: list[int]
    message: str
    places: list[SampledStack]


class RankHistory(Struct):
    rank: int
    steps: int
    last_step: int
    # Of the last steps outside our windows, by the step log's names.
    median_us: dict[str, int]
    # For each stretch of steps: its first, the median and the longest, and whether it was profiled.
    points: list[tuple[int, int, int, bool]]
    # Step, host bytes and device bytes.
    memory: list[tuple[int, int | None, int | None]]
    # The median and the 95th percentile of the last steps, as `status` and `top` give them.
    recent_us: tuple[int, int] = (0, 0)
    # The loss and the like, by the step log's names.
    curves: dict[str, Curve] = {}


class History(Struct):
    run: str
    ranks: list[RankHistory]
    events: list[Event]
    straggler: Straggler | None
    events_left_out: int = 0


@dataclass
class StepTable:
    """Holds a rank's steps, in their order."""

    # A row for each of COLUMNS, or of PACED_COLUMNS if the device was timed.
    columns: Array
    # When each step ended, since the epoch.
    ended: Array

    def __getitem__(self, name: str) -> Array:
        return np.asarray(self.columns[PACED_COLUMNS.index(name)])

    @property
    def step(self) -> Array:
        return self["step"]

    @property
    def profiled(self) -> Array:
        return self["profiled"] > 0


def read_history(
    control: ControlFolder, run: str, notes: list[str], since: float = 0
) -> tuple[History | None, dict[int, StepTable]]:
    reader = step_log.StepLogReader(control, run)
    # For each line of steps: how many it has, and when the last ended.
    batches: dict[int, list[tuple[int, float]]] = defaultdict(list)
    columns: dict[int, list[array[int]]] = defaultdict(lambda: [array("q") for _ in COLUMNS])
    memory, waiting = defaultdict(list), defaultdict[int, float](float)
    on_device: dict[int, list[Array]] = defaultdict(list)
    series: dict[int, dict[str, list[Array]]] = defaultdict(dict)
    events: dict[tuple[int, str], Event] = {}
    if (share := _MOST_BYTES / max(reader.size(), 1)) < 1:
        notes.append(f"The step log is large, so {share:.0%} of it is read, evenly spread.")
    for line in reader.new_lines() if share >= 1 else reader.some_lines(share):
        rank = line["rank"]
        if line["kind"] == "device_steps":
            with suppress(TypeError, OverflowError):
                lists = [array("q", line[name]) for name in step_sources.DEVICE_COLUMNS]
                on_device[rank].append(np.array(lists).T)
            continue
        if line["kind"] == "values":
            numerics.add_line(series[rank], line)
            continue
        if line["kind"] != "steps":
            event = Event(line["kind"], line["step"], [], line["message"], line.get("places", []))
            events.setdefault((event.step, event.kind), event).ranks.append(rank)
            continue
        with suppress(TypeError, ValueError, OverflowError):
            values = [array("q", line[name]) for name in COLUMNS]
            batches[rank].append((len(values[0]), float(line.get("ended") or line.get("time", 0))))
            for column, more in zip(columns[rank], values, strict=True):
                column.extend(more)
            waiting[rank] = min(max(0.0, float(line.get("waiting_share", 0))), 1)
            memory[rank].append(
                (line["step"][-1], line.get("host_bytes"), line.get("device_bytes"))
            )
    if not columns:
        return None, {}
    points = max(min(_MOST_POINTS, _MOST_POINTS_IN_ALL // len(columns)), 1)
    tables = {rank: _table(np.array(columns.pop(rank)), batches[rank]) for rank in sorted(columns)}
    tables = {rank: _after(table, since) for rank, table in tables.items()}
    ranks = []
    for rank, logged in tables.items():
        table = tables[rank] = _paced(logged, on_device.pop(rank, []))
        ranks.append(
            each := _rank(rank, table, logged, sorted(memory[rank], key=lambda m: m[0]), points)
        )
        each.curves = numerics.curves(series.pop(rank, {}), points)
        each.median_us |= step_log.waiting(each.median_us, waiting[rank])
    # Slow steps may be many, and must not crowd out the rest.
    kept = sorted(events.values(), key=lambda e: (e.kind != "slow_step", e.step))[-_MOST_EVENTS:]
    history = History(
        run=run,
        ranks=ranks,
        events=sorted(kept, key=lambda event: event.step),
        straggler=stragglers.from_medians({rank.rank: rank.median_us for rank in ranks}),
        events_left_out=len(events) - len(kept),
    )
    return history, tables


def _table(columns: Array, batches: list[tuple[int, float]]) -> StepTable:
    counts, times = np.array(batches).T
    counts, elapsed = counts.astype(int), np.cumsum(columns[1]) / 1e6
    ended = elapsed + np.repeat(times - elapsed[np.cumsum(counts) - 1], counts)
    if (np.diff(columns[0]) >= 0).all():
        return StepTable(columns, ended)
    order = np.argsort(columns[0], kind="stable")
    return StepTable(columns[:, order], ended[order])


def _after(table: StepTable, since: float) -> StepTable:
    later = table.ended > since
    return (
        StepTable(table.columns[:, later], table.ended[later]) if since and later.any() else table
    )


def _paced(table: StepTable, device_rows: list[Array]) -> StepTable:
    """Leaves out the last few steps, whose times on the device had not been read."""
    if not device_rows:
        return table
    paced = step_log.with_device_times(table.columns.T, np.concatenate(device_rows))
    if not len(timed := np.flatnonzero(step_log.are_timed(paced))):
        return table
    end = timed[-1] + 1
    if len(paced) - end > _UNREAD_STEPS and table.ended[-1] - table.ended[end] > _UNREAD_S:
        end = len(paced)
    return StepTable(paced[:end].T, table.ended[:end])


def _points(table: StepTable, count: int) -> list[tuple[int, int, int, bool]]:
    """Sums up each of `count` stretches. The first ones have a step more than the others."""
    size, longer = divmod(len(table.step), count)
    indexes = np.split(np.arange(len(table.step)), [longer * (size + 1)])
    points: list[tuple[int, int, int, bool]] = []
    for rows in (indexes[0].reshape(-1, size + 1), indexes[1].reshape(-1, size)):
        walls, profiled = table["wall_us"][rows], table.profiled[rows].sum(axis=1) > 0
        columns = table.step[rows[:, 0]], np.median(walls, axis=1), walls.max(axis=1)
        points += zip(*np.array(columns, int).tolist(), profiled.tolist(), strict=True)
    return points


def _rank(
    rank: int,
    table: StepTable,
    logged: StepTable,
    memory: list[tuple[int, int | None, int | None]],
    points: int,
) -> RankHistory:
    wall, profiled = table["wall_us"], table.profiled
    recent = table.columns[:, np.flatnonzero(profiled.all() | ~profiled)[-_RECENT:]]
    last, of_ours = wall[-step_log.RECENT :], profiled[-step_log.RECENT :]
    is_fresh = table.ended > table.ended[-1] - step_log.TIMED_STAND_FOR_S
    timed = table.columns.T[is_fresh & step_log.are_timed(table.columns.T)][-_RECENT:]
    return RankHistory(
        rank=rank,
        steps=len(logged.step),
        last_step=int(logged.step[-1]),
        median_us=step_log.medians(recent.T, timed),
        points=_points(table, min(points, len(table.step))),
        memory=memory[:: len(memory) // points + 1],
        recent_us=step_log.median_and_p95(last[step_log.are_typical(of_ours.tolist())].tolist()),
    )
