"""Figures for a mean step on a mean rank."""

from collections import Counter, defaultdict
from collections.abc import Callable

import numpy as np
from msgspec import Struct

from stepscope.analysis.metrics import stragglers
from stepscope.analysis.metrics.efficiency import rate
from stepscope.analysis.model.digest import PHASES, Digest, Operator

_SUMMED = ("count", "self_us", "total_us", "flops", "bytes", "counted_us")


class MeanOperator(Struct):
    name: str
    kind: str
    calls_per_step: float
    self_us_per_step: float
    total_us_per_step: float
    # Those with the most self time.
    shapes: str
    source: str
    # Zero where they are not counted. The rate goes by its kernels' time, if it has any.
    flops_per_step: float = 0
    bytes_per_step: float = 0
    flops_per_second: float | None = None
    busiest_unit: str = ""


def mean_operators(
    digests: list[Digest], of: Callable[[Digest], list[Operator]]
) -> list[MeanOperator]:
    sums: dict[tuple[str, str], list[float]] = defaultdict(lambda: [0.0] * 6)
    shapes: dict[str, Counter[str]] = defaultdict(Counter)
    sources: dict[str, Counter[str]] = defaultdict(Counter)
    units: dict[str, str] = {}
    for digest in digests:
        weight = 1 / len(digest.steps) / len(digests)
        for operator in of(digest):
            figures = sums[operator.name, operator.kind]
            units[operator.name] = units.get(operator.name) or operator.busiest_unit
            for index, name in enumerate(_SUMMED):
                figures[index] += getattr(operator, name) * weight
            for parts, tally in ((operator.shapes, shapes), (operator.sources, sources)):
                for part in parts:
                    tally[operator.name][part.name] += round(part.self_us)

    def top(tally: Counter[str]) -> str:
        return tally.most_common(1)[0][0] if tally else ""

    merged = [
        MeanOperator(
            name,
            kind,
            round(n, 3),
            round(own, 3),
            round(total, 3),
            top(shapes[name]),
            top(sources[name]),
            round(flops),
            round(moved),
            rate(flops, counted_us),
            units[name],
        )
        for (name, kind), (n, own, total, flops, moved, counted_us) in sums.items()
    ]
    return sorted(merged, key=lambda operator: -operator.self_us_per_step)


def mean_phases(digests: list[Digest]) -> dict[str, float]:
    return {
        phase: round(sum(d.mean_us(phase) for d in digests) / len(digests), 3)
        for phase in (PHASES if digests else ())
    }


def straggler(digests: list[Digest]) -> stragglers.Straggler | None:
    """Compares the ranks in the steps that all of them recorded."""
    ranks = [digest.rank for digest in digests]
    if len(ranks) < 2 or len(set(ranks)) < len(ranks):
        return None
    # The waits of a rank whose collectives were not recorded would look like work.
    if len({each.device.comm_overlap_pct is None for each in digests if each.device}) > 1:
        return None
    by_number = [{step.step: step for step in digest.steps} for digest in digests]
    common = [number for number in by_number[0] if all(number in each for each in by_number)]
    steps = [[each[number] for number in common] for each in by_number]
    work = {
        phase: np.array([[step.phases_us.get(phase, 0) for step in row] for row in steps])
        for phase in PHASES
        if phase != "communication"
    }
    return stragglers.find(ranks, np.array([[s.duration_us for s in row] for row in steps]), work)
