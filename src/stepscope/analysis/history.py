"""What the step log of a run says."""

from array import array
from collections import defaultdict, deque
from contextlib import suppress
from pathlib import Path

import numpy as np
from msgspec import Struct

from stepscope.analysis.metrics import stragglers
from stepscope.analysis.metrics.stragglers import Straggler
from stepscope.analysis.model.spans import Array
from stepscope.errors import StepscopeError
from stepscope.store import capture, step_log
from stepscope.store.control import ControlFolder
from stepscope.store.files import read_document
from stepscope.store.step_log import COLUMNS, TIMES, Place

_MOST_POINTS = 400
_MOST_POINTS_IN_ALL = 30_000
_MOST_EVENTS = 200
_RECENT = 200


class Event(Struct):
    kind: str
    step: int
    ranks: list[int]
    message: str
    places: list[Place]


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


class History(Struct):
    run: str
    ranks: list[RankHistory]
    events: list[Event]
    straggler: Straggler | None


def find(path: Path) -> History | None:
    """Of the run that took this capture, or else of the last run with this control folder."""
    for manifest in sorted(path.glob("rank*.manifest"))[:1] if path.is_dir() else ():
        with suppress(OSError, StepscopeError):
            about = read_document(manifest, capture.VERSION, capture.Manifest)
            return read(ControlFolder(about.control), about.run)
    control = ControlFolder(path)
    run = step_log.latest_run(control) if path.is_dir() else None
    return None if run is None else read(control, run)


def read(control: ControlFolder, run: str) -> History | None:
    columns: dict[int, list[array[int]]] = defaultdict(lambda: [array("q") for _ in COLUMNS])
    memory = defaultdict(list)
    on_device: dict[int, deque[tuple[int, ...]]] = defaultdict(lambda: deque(maxlen=_RECENT))
    events: dict[tuple[int, str], Event] = {}
    for line in step_log.Reader(control, run).new_lines():
        rank = line["rank"]
        if line["kind"] == "device_steps":
            with suppress(TypeError, OverflowError):
                lists = [array("q", line[name]) for name in step_log.DEVICE_COLUMNS]
                on_device[rank].extend(zip(*lists, strict=True))
            continue
        if line["kind"] != "steps":
            event = Event(line["kind"], line["step"], [], line["message"], line.get("places", []))
            events.setdefault((event.step, event.kind), event).ranks.append(rank)
            continue
        with suppress(TypeError, OverflowError):
            values = [array("q", line[name]) for name in COLUMNS]
            for column, more in zip(columns[rank], values, strict=True):
                column.extend(more)
            memory[rank].append(
                (line["step"][-1], line.get("host_bytes"), line.get("device_bytes"))
            )
    if not columns:
        return None
    points = max(min(_MOST_POINTS, _MOST_POINTS_IN_ALL // len(columns)), 1)
    ranks = [
        _rank(rank, np.array(columns.pop(rank)), sorted(memory[rank], key=lambda m: m[0]), points)
        for rank in sorted(columns)
    ]
    for each in ranks:
        each.median_us |= step_log.device_medians(on_device[each.rank])
    # Slow steps may be many, and must not crowd out the rest.
    kept = sorted(events.values(), key=lambda e: (e.kind != "slow_step", e.step))[-_MOST_EVENTS:]
    return History(
        run=run,
        ranks=ranks,
        events=sorted(kept, key=lambda event: event.step),
        straggler=stragglers.from_medians({rank.rank: rank.median_us for rank in ranks}),
    )


def _rank(
    rank: int, table: Array, memory: list[tuple[int, int | None, int | None]], points: int
) -> RankHistory:
    table = table[:, np.argsort(table[0], kind="stable")]
    step, wall, profiled = table[0], table[1], table[-1] > 0
    recent = (table if profiled.all() else table[:, ~profiled])[1:-1, -_RECENT:]
    stretches = np.array_split(np.arange(len(step)), min(points, len(step)))
    return RankHistory(
        rank=rank,
        steps=len(step),
        last_step=int(step[-1]),
        median_us=dict(zip(TIMES, np.median(recent, axis=1).astype(int).tolist(), strict=True)),
        points=[
            (int(step[s[0]]), int(np.median(wall[s])), int(wall[s].max()), bool(profiled[s].any()))
            for s in stretches
        ],
        memory=memory[:: len(memory) // points + 1],
    )
