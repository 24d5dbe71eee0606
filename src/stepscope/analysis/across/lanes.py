"""One step of all ranks as lanes over the same stretch of time, for the page."""

from collections.abc import Sequence
from itertools import groupby
from statistics import median

import numpy as np
from msgspec import Struct

from stepscope.analysis.across import totals
from stepscope.analysis.across.job_calls import JobCalls
from stepscope.analysis.across.matching import Matches
from stepscope.analysis.model.calls import LANE_CELLS
from stepscope.analysis.model.digest import Digest, Exchange
from stepscope.analysis.model.spans import Array, Spans

_MOST_RANKS = 1024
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


def of_a_typical_step(calls: JobCalls, matches: Matches, suspects: Sequence[int]) -> Lanes | None:
    """The stretch is the step as the devices ran it. A host may be ahead, in the next step."""
    waits, members = totals.waits_ns(calls, matches), range(len(calls.ranks))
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
    return Lanes(step, length_us, found[:_MOST_RANKS], len(found[_MOST_RANKS:]))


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
