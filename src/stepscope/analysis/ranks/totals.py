"""Sums up the matched calls of all ranks: as totals, as lanes, and as changes between captures."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby
from statistics import median

import numpy as np
from msgspec import Struct

from stepscope.analysis.metrics.means import MeanCollective
from stepscope.analysis.model import calls
from stepscope.analysis.model.calls import LANE_CELLS, Column, bus_factor
from stepscope.analysis.model.digest import PHASES, Digest, Exchange
from stepscope.analysis.model.spans import Array, Spans
from stepscope.analysis.ranks.matching import JobCalls, Matches
from stepscope.util.wording import size

# Each kind of collective in a mean step on a mean rank: its bytes, waiting and transfer.


def waits_ns(calls: JobCalls, matches: Matches) -> Array:
    """Gives how long each call waited for the last member to come."""
    last_start = np.append(matches.last_start, [0])[matches.of_call]
    waited = np.clip(last_start - calls.start, 0, calls.end - calls.start)
    return np.where(matches.of_call >= 0, waited, 0)


def by_name(calls: JobCalls, matches: Matches) -> list[MeanCollective]:
    steps = sum(len(digest.steps) for digest in calls.digests)
    size, length, waits = (
        calls.column(Column.BYTES),
        calls.end - calls.start,
        waits_ns(calls, matches),
    )
    matched = matches.of_call >= 0
    in_steps = calls.column(Column.STEP) >= 0
    group_size = np.array([group.size for group in calls.groups] + [0])[calls.group]
    group_size = np.where(group_size > 0, group_size, np.append(matches.size, [0])[matches.of_call])
    found = []
    for number, name in enumerate(calls.names):
        every = (calls.name == number) & in_steps
        split, time_us = every & matched, float(length[every].sum()) / steps / 1000
        if not every.any():
            continue
        # gloo gives the size of one rank's part.
        is_a_part = name == "all_gather" and not calls.groups
        whole = size * (np.maximum(group_size, 1) if is_a_part else 1)
        waiting = float(waits[split].sum() / max(length[split].sum(), 1)) if split.any() else None
        timed = split & (size > 0)
        on_the_bus = sum(
            bus_factor(name, ranks) * float(whole[timed & (group_size == ranks)].sum())
            for ranks in np.unique(group_size[timed]).tolist()
        )
        moving_s = float((length - waits)[timed].sum()) / 1e9
        found.append(
            MeanCollective(
                name=name,
                calls_per_step=round(int(every.sum()) / steps, 3),
                bytes_per_step=round(float(whole[every].sum()) / steps),
                wait_us_per_step=None if waiting is None else round(waiting * time_us, 3),
                transfer_us_per_step=None if waiting is None else round((1 - waiting) * time_us, 3),
                time_us_per_step=round(time_us, 3),
                bus_bytes_per_second=round(on_the_bus / moving_s) if moving_s else None,
            )
        )
    return sorted(found, key=lambda collective: -collective.time_us_per_step)


# One step of all ranks as lanes over the same stretch of time, for the page.


_MOST_LANES = 1024
_NOTHING, _COMPUTES = -1, 8
# A kind, and for how many cells it lasts.
Lane = list[tuple[int, int]]


class RankLanes(Struct):
    rank: int
    waiting_us: float
    # The kinds are the host's phases; 0 for computing; and 0 for transfer or 1 for waiting.
    host: Lane
    compute: Lane
    collectives: Lane


class Lanes(Struct):
    step: int | None
    length_us: float
    # Those at fault come first, and then those whose wait is furthest from the usual.
    ranks: list[RankLanes]
    ranks_left_out: int


def lanes_of_a_typical_step(
    calls: JobCalls, matches: Matches, suspects: Sequence[int]
) -> Lanes | None:
    """Lays one typical step of all ranks out as lanes.

    The stretch is the step as the devices ran it. A host may be ahead, in the next step.
    """
    waits, members = waits_ns(calls, matches), range(len(calls.ranks))
    steps = [_drawn_steps(*each) for each in zip(calls.digests, calls.exchanges, strict=True)]
    if not (common := [step for step in steps[0] if all(step in its for its in steps)]):
        return None
    # As the last step runs on the device, a host that is ahead is no longer recorded.
    common = common[:-1] if len(common) > 2 else common
    by_wait = sorted(
        common, key=lambda step: waits[calls.step == (-1 if step is None else step)].sum()
    )
    step = by_wait[len(by_wait) // 2]
    clocks = calls.epoch_ns + calls.offsets
    began = int(median(steps[m][step][0] - int(clocks[m]) for m in members))
    length_us = median(its[step][1] for its in steps)
    edges = began + np.linspace(0, 1000 * length_us, LANE_CELLS + 1).astype(np.int64)
    found = [_of_a_rank(calls, member, waits, edges) for member in members]
    usual_us = median(each.waiting_us for each in found)
    found.sort(key=lambda each: (each.rank not in suspects, -abs(each.waiting_us - usual_us)))
    return Lanes(step, length_us, found[:_MOST_LANES], len(found[_MOST_LANES:]))


def _drawn_steps(digest: Digest, exchange: Exchange) -> dict[int | None, tuple[int, float]]:
    """Gives when each began, and its length."""
    starts = (exchange.true_step_starts_ns or exchange.step_starts_ns)[: len(exchange.lanes)]
    return {s.step: (start, s.duration_us) for s, start in zip(digest.steps, starts, strict=False)}


def _of_a_rank(calls: JobCalls, member: int, waits: Array, edges: Array) -> RankLanes:
    digest, exchange, rows = calls.digests[member], calls.exchanges[member], calls.rows_of(member)
    moments = (edges[:-1] + edges[1:]) // 2 + calls.epoch_ns + int(calls.offsets[member])
    on_the_host = [sum(s.host_phases_us.values()) or s.duration_us for s in digest.steps]
    host = _at(moments, exchange.step_starts_ns, on_the_host, exchange.lanes)
    computes = host >= _COMPUTES
    if exchange.compute_lanes:
        lengths_us = [step.duration_us for step in digest.steps]
        computes = (
            _at(moments, exchange.true_step_starts_ns, lengths_us, exchange.compute_lanes) > 0
        )
    start, cells = calls.start[rows], Spans(edges[:-1], edges[1:])
    # The vendor's analysis also knows of the wait for ranks that have no trace.
    whole_us = sum(each.wait_us + each.transfer_us for each in digest.collectives)
    share = sum(each.wait_us for each in digest.collectives) / (whole_us or 1)
    moving = start + np.maximum(waits[rows], (share * (calls.end[rows] - start)).astype(np.int64))
    waiting, transfer = (
        Spans.of(*ends).within(cells) for ends in ((start, moving), (moving, calls.end[rows]))
    )
    return RankLanes(
        rank=digest.rank,
        waiting_us=round(float(waiting.sum()) / 1000, 1),
        host=_runs(np.where(host < 0, _NOTHING, host % _COMPUTES)),
        compute=_runs(np.where(computes, 0, _NOTHING)),
        collectives=_runs(
            np.where(waiting + transfer > np.diff(edges) / 4, waiting > transfer, _NOTHING)
        ),
    )


def _at(moments: Array, starts_ns: list[int], lengths_us: list[float], lanes: list[bytes]) -> Array:
    found = np.full(len(moments), _NOTHING)
    for start, length_us, lane in zip(starts_ns, lengths_us, lanes, strict=False):
        cell = np.floor((moments - start) / (1000 * length_us or 1) * len(lane)).astype(int)
        inside = (cell >= 0) & (cell < len(lane))
        found[inside] = np.frombuffer(lane, np.uint8)[cell[inside]]
    return found


def _runs(kinds: Array) -> Lane:
    return [(kind, len(list(same))) for kind, same in groupby(kinds.tolist())]


# How one capture's communication differs from another's.


_MOST_RANKS = 16


def communication_series(digests: Sequence[Digest]) -> dict[str, list[float]]:
    """Gives each kind of collective's time in each step, and the part with no work beside it."""
    found: dict[str, list[list[float]]] = defaultdict(list)
    for digest in digests[:_MOST_RANKS]:
        for name, table in _by_name(digest).items():
            length = (table[Column.END] - table[Column.START]) / 1000
            beside = (table[Column.WORK_AT_END] - table[Column.WORK_AT_START]) / 1000
            for label, times in (
                (name, length),
                (f"{name}, with no compute beside it", length - beside),
            ):
                by_step = np.bincount(table[Column.STEP], times, len(digest.steps)).tolist()
                found[label].append(
                    [us for us, s in zip(by_step, digest.steps, strict=False) if not s.set_apart]
                )
    return {
        name: [sum(each) / len(rows) for each in zip(*rows, strict=False)]
        for name, rows in found.items()
    }


def notes_on_changes(before: Digest, after: Digest) -> list[str]:
    old, new = _facts(before), _facts(after)
    said = []
    for name in old | new:
        pairs = zip(old.get(name, ("no calls",)), new.get(name, ("no calls",)), strict=False)
        if changed := [
            f"{was} before, and {now} after" for was, now in pairs if was != now and was and now
        ]:
            said.append(f"{name} has {'; '.join(changed)}.")
    if before.device and after.device:
        was, now = before.device.comm_overlap_pct, after.device.comm_overlap_pct
        if was is not None and now is not None and abs(now - was) >= 5:
            said.append(
                f"Compute hides {was:.0f}% of the communication before, and {now:.0f}% after."
            )
    return said


def _by_name(digest: Digest) -> dict[str, np.ndarray]:
    if digest.exchange is None:
        return {}
    table = calls.table(digest.exchange)
    table = table[:, table[Column.STEP] >= 0]
    parts = {
        name: table[:, table[Column.NAME] == n] for n, name in enumerate(digest.exchange.names)
    }
    return {name: part for name, part in parts.items() if part.size}


def _facts(digest: Digest) -> dict[str, tuple[str, ...]]:
    facts = {}
    for name, table in _by_name(digest).items():
        known = table[Column.PHASE][table[Column.PHASE] >= 0]
        counts = zip(PHASES, np.bincount(known), strict=False)
        phases = [f"{n / len(known):.0%} in {phase}" for phase, n in counts if n > len(known) / 10]
        moved = float(table[Column.BYTES].sum()) / len(digest.steps)
        facts[name] = (
            f"{table.shape[1] / len(digest.steps):.3g} calls a step",
            f"{size(moved)} a step" if moved else "",
            f"calls {' and '.join(phases)}" if phases else "",
        )
    return dict(facts)
