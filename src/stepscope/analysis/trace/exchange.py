"""One rank's communication, in the form in which ranks are matched."""

import re
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from stepscope.analysis.model import calls, vocabulary
from stepscope.analysis.model.calls import LANE_CELLS, Column
from stepscope.analysis.model.digest import PHASES, Exchange, Group
from stepscope.analysis.model.spans import Array, Spans
from stepscope.analysis.model.timeline import NOBODY, Timeline
from stepscope.analysis.model.trace import UNKNOWN, CallDetails, Events, Kind, Numbering, Trace
from stepscope.analysis.trace.phases import Phases
from stepscope.classify import Place

_ON_THE_HOST = re.compile(r"^(gloo|mpi|ucc):[^:]")
_NOTHING = CallDetails("", "", (), UNKNOWN, UNKNOWN, 0, 0)
_MOST_CALLS, _STEPS_WITH_LANES = 100_000, 8


def of(
    timeline: Timeline, host: Phases, places_in: Callable[[Spans], list[Place]]
) -> Exchange | None:
    trace = timeline.trace
    kernels = timeline.device.take(rows := trace.of_kind(timeline.device, Kind.COMMUNICATION))
    events: Events
    if len(kernels):
        events = kernels
        made_at = np.where(kernels.launch == UNKNOWN, kernels.start, kernels.launch)
        working = timeline.device.spans(trace.of_kind(timeline.device, Kind.COMPUTE, Kind.AI_CPU))
        callers = timeline.launcher[rows]
    else:
        rows = np.flatnonzero(trace.named(timeline.host, _ON_THE_HOST))
        events = timeline.host.take(
            rows := rows[np.argsort(timeline.host.start[rows], kind="stable")]
        )
        made_at, callers = events.start, timeline.parent[rows]
        working = _host_work(timeline, events) | timeline.device.spans()
    if not len(events) or trace.has_only_totals:
        return None
    if len(events) > _MOST_CALLS:
        trace.notes.append(f"Only the first {_MOST_CALLS:,} collectives are matched across ranks.")
        events, made_at = events.take(slice(_MOST_CALLS)), made_at[:_MOST_CALLS]
    exposed = events.spans() - working
    began = min(int(timeline.steps.start[0]), int(events.start[0]))
    ended = max(int(timeline.steps.end[-1]), int(events.end.max()))

    def work_at(moments: Array) -> Array:
        return np.asarray(
            moments - began - exposed.within(Spans(np.full(len(moments), began), moments))
        )

    names, groups, described = _described(timeline, events, callers)
    _add_our_messages(trace, events, names, described)
    in_phase = np.array([host[phase].holds(made_at) for phase in PHASES])
    columns = described | {
        Column.STEP: np.where(
            timeline.is_from_before(kernels) if len(kernels) else False,
            UNKNOWN,
            timeline.steps.index_of(made_at),
        ),
        Column.START: events.start + trace.base_ns,
        Column.END: events.end + trace.base_ns,
        Column.WORK_AT_START: work_at(events.start),
        Column.WORK_AT_END: work_at(events.end),
        Column.BLOCKS: exposed.holds(events.end - 1),
        Column.IDLE_BEFORE: _idle_before(events, working)
        if len(kernels)
        else np.zeros_like(events.end),
        Column.PHASE: _phases(in_phase, host, made_at),
    }
    return Exchange(
        names=names,
        groups=groups,
        table=calls.packed(columns),
        span_ns=(began + trace.base_ns, ended + trace.base_ns),
        work_ns=int(work_at(np.array([ended]))[0]),
        step_starts_ns=(timeline.steps.start + trace.base_ns).tolist(),
        lanes=_lanes(timeline, host, working),
        where=places_in(
            exposed if not len(kernels) else Spans.of(kernels.launch, kernels.launch_end)
        ),
        true_step_starts_ns=(timeline.true_steps.start + trace.base_ns).tolist(),
        compute_lanes=[_busy(cells, working).tobytes() for cells in _cells(timeline.true_steps)],
        caller=_commonest_caller(timeline, made_at),
    )


def _idle_before(events: Events, working: Spans) -> Array:
    busy = working | events.spans()
    if not len(busy):
        return np.zeros(len(events), np.int64)
    index = np.maximum(busy.index_of(events.start), 0)
    is_first = np.diff(events.start, prepend=-1) > 0
    begins = (busy.start[index] == events.start) & (index > 0) & is_first
    return np.where(begins, events.start - busy.end[index - 1], 0)


def _host_work(timeline: Timeline, events: Events) -> Spans:
    # A range in which a collective ends may be waiting for it. An operator never is.
    trace, host = timeline.trace, timeline.host
    ends = np.sort(events.end)
    holds_an_end = np.searchsorted(ends, host.start) < np.searchsorted(ends, host.end, "right")
    computes = trace.named(host, vocabulary.ARITHMETIC, Kind.OPERATOR)
    others = ~trace.named(host, vocabulary.COLLECTIVE) & ~timeline.is_step & ~holds_an_end
    return host.spans((computes | others) & timeline.on_training_track)


def _phases(in_phase: Array, host: Phases, made_at: Array) -> Array:
    # A call is itself communication, so it takes the phase that was left for it.
    own = PHASES.index("communication")
    before = host["communication"].index_of(made_at)
    moments = np.where(before < 0, made_at, np.append(host["communication"].start, [0])[before] - 1)
    earlier = np.array([host[phase].holds(moments) for phase in PHASES])
    chosen = np.where(in_phase[own], earlier, in_phase)
    return np.where(chosen.any(axis=0), chosen.argmax(axis=0), UNKNOWN)


def _described(
    timeline: Timeline, events: Events, callers: Array
) -> tuple[list[str], list[Group], dict[Column, Array]]:
    trace, host = timeline.trace, timeline.host
    names, groups, rows = Numbering(), Numbering(), []
    plain = {name: calls.plain_name(trace.text(name)) for name in np.unique(events.name).tolist()}
    listed = _listed_groups(trace.header)
    taken = Counter[tuple[int, int]]()
    by_track: dict[int, int] = {}
    for start, end, name, track, caller in zip(
        *(
            column.tolist()
            for column in (
                events.start,
                events.end,
                events.name,
                events.track,
                callers[: len(events)],
            )
        ),
        strict=True,
    ):
        alike = trace.call_details.get((start, end), [_NOTHING])
        details, taken[start, end] = alike[taken[start, end] % len(alike)], taken[start, end] + 1
        while not details.name and caller != NOBODY:
            outer = trace.call_details.get(
                (int(host.start[caller]), int(host.end[caller])), [_NOTHING]
            )[0]
            details, caller = outer if outer.name else details, timeline.parent[caller]
        members = details.members or listed.get(details.group, ())
        group = UNKNOWN
        if details.group or members:
            group = by_track[track] = groups[
                details.group, members, max(details.size, len(members))
            ]
        named = calls.plain_name(details.name) if details.name else plain[name]
        rows.append((names[named], group, details.number, details.peer, details.bytes))
    table = np.array(rows, np.int64).T
    # A kernel that was launched before the window has no arguments, but runs on its group's stream.
    if by_track:
        of_its_stream = np.array([by_track.get(track, UNKNOWN) for track in events.track.tolist()])
        table[1] = np.where(table[1] == UNKNOWN, of_its_stream, table[1])
    order = (Column.NAME, Column.GROUP, Column.NUMBER, Column.PEER, Column.BYTES)
    return list(names), [Group(*group) for group in groups], dict(zip(order, table, strict=True))


def _add_our_messages(
    trace: Trace, events: Events, names: list[str], described: dict[Column, Array]
) -> None:
    # Each was noted just before its call. The two clocks differ a little, so the order counts.
    direct = [number for number, name in enumerate(names) if name in (calls.SEND, calls.RECEIVE)]
    rows = np.flatnonzero(np.isin(described[Column.NAME], direct))
    with suppress(KeyError, IndexError, TypeError, ValueError, OverflowError):
        time, peer, size = np.array(trace.ours["messages"], np.int64).reshape(-1, 3).T
        noted = np.arange(len(rows))
        if len(time) != len(rows):
            noted = np.searchsorted(time - trace.base_ns, events.start[rows], "right") - 1
            # A later event has no note of its own, as with a receive from any rank.
            has_one = np.diff(noted, prepend=-1) > 0
            rows, noted = rows[has_one], noted[has_one]
        described[Column.PEER][rows], described[Column.BYTES][rows] = peer[noted], size[noted]


def _listed_groups(header: dict[str, object]) -> dict[str, tuple[int, ...]]:
    try:
        listed = header["distributedInfo"]["pg_config"]  # type: ignore[index]
        return {str(each["pg_name"]): tuple(map(int, each["ranks"])) for each in listed}
    except (LookupError, TypeError, ValueError):
        return {}


def _commonest_caller(timeline: Timeline, made_at: Array) -> str:
    """Finds the innermost range of the job's own that lies around most of the calls."""
    trace, host = timeline.trace, timeline.host
    is_own = trace.of_kind(host, Kind.RANGE) & ~timeline.is_step & timeline.on_training_track
    ranges = host.take(is_own & ~trace.named(host, vocabulary.COLLECTIVE))
    moments = np.sort(made_at)
    counts = np.searchsorted(moments, ranges.end) - np.searchsorted(moments, ranges.start)
    by_name = np.bincount(ranges.name, counts, 1)
    lengths = np.bincount(ranges.name, ranges.end - ranges.start, 1)
    most = np.flatnonzero(2 * by_name > len(moments))
    return trace.text(most[lengths[most].argmin()]) if len(most) else ""


def _lanes(timeline: Timeline, host: Phases, working: Spans) -> list[bytes]:
    """Draws the first steps with a byte for each cell: its phase, plus 8 while it computes."""
    lanes = []
    for cells in _cells(timeline.steps):
        phase = np.argmax([host[name].within(cells) for name in PHASES], axis=0)
        lanes.append((phase + 8 * _busy(cells, working)).astype(np.uint8).tobytes())
    return lanes


def _cells(steps: Spans) -> list[Spans]:
    ends = list(zip(steps.start, steps.end, strict=True))[:_STEPS_WITH_LANES]
    edges = (
        start + np.linspace(0, end - start, LANE_CELLS + 1).astype(np.int64) for start, end in ends
    )
    return [Spans(each[:-1], each[1:]) for each in edges]


def _busy(cells: Spans, working: Spans) -> Array:
    return np.asarray(2 * working.within(cells) > cells.end - cells.start, np.uint8)
