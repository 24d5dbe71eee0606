"""A typical step of some ranks as lanes, for the page."""

from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from stepscope.analysis.across import totals
from stepscope.analysis.across.job_calls import JobCalls
from stepscope.analysis.across.matching import Matches
from stepscope.analysis.model.calls import LANE_CELLS
from stepscope.analysis.model.spans import Spans

_MOST_RANKS = 8


class RankLanes(Struct):
    rank: int
    # From the first rank's start of the step, on one clock.
    start_us: float
    length_us: float
    # For each cell: the host's phase, plus 8 while it computes.
    cells: list[int]
    # 1 for transfer, and 2 for waiting.
    link: list[int]


class Lanes(Struct):
    step: int | None
    ranks: list[RankLanes]
    ranks_left_out: int


def of_a_typical_step(calls: JobCalls, matches: Matches, suspects: Sequence[int]) -> Lanes | None:
    spread = np.linspace(0, len(calls.ranks) - 1, _MOST_RANKS).astype(int).tolist()
    blamed = [
        calls.ranks.index(rank) for rank in suspects[: _MOST_RANKS // 2] if rank in calls.ranks
    ]
    members = sorted(list(dict.fromkeys([*blamed, *spread]))[:_MOST_RANKS])
    drawn = calls.digests[members[0]].steps[: len(calls.exchanges[members[0]].lanes)]
    if not drawn:
        return None
    typical = sorted(drawn, key=lambda step: step.duration_us)[(len(drawn) - 1) // 2].step
    waits, found = totals.waits_ns(calls, matches), []
    for member in members:
        digest, exchange, rows = (
            calls.digests[member],
            calls.exchanges[member],
            calls.rows_of(member),
        )
        for step, cells, began in zip(
            digest.steps, exchange.lanes, exchange.step_starts_ns, strict=False
        ):
            if step.step == typical:
                began -= calls.epoch_ns + int(calls.offsets[member])
                edges = np.linspace(began, began + 1000 * step.duration_us, LANE_CELLS + 1).astype(
                    np.int64
                )
                start, end, moving = (
                    calls.start[rows],
                    calls.end[rows],
                    calls.start[rows] + waits[rows],
                )
                waiting, transfer = (
                    Spans.of(a, b).within(Spans(edges[:-1], edges[1:]))
                    for a, b in ((start, moving), (moving, end))
                )
                link = np.where(
                    waiting + transfer > np.diff(edges) / 4, 1 + (waiting > transfer), 0
                )
                found.append(
                    RankLanes(
                        digest.rank, began / 1000, step.duration_us, list(cells), link.tolist()
                    )
                )
    first_us = min(each.start_us for each in found)
    for each in found:
        each.start_us = round(each.start_us - first_us, 1)
    return Lanes(typical, found, len(calls.ranks) - len(found))
