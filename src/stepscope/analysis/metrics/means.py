"""Figures for a mean step on a mean rank."""

from collections import Counter, defaultdict
from collections.abc import Callable

import numpy as np
from msgspec import Struct

from stepscope.analysis.metrics import stragglers
from stepscope.analysis.model.digest import PHASES, Digest, Operator
from stepscope.analysis.model.flops import known_peak

# How well the model runs on a mean rank: its modules, its FLOP/s and its MFU.


class MeanModule(Struct):
    # Its path from the outermost module, with "/" between the levels.
    name: str
    calls_per_step: float
    forward_us_per_step: float
    backward_us_per_step: float
    flops_per_step: float
    flops_per_second: float | None


class MeanCollective(Struct):
    name: str
    calls_per_step: float
    bytes_per_step: float
    # None with no other rank's trace, without which the two cannot be told apart.
    wait_us_per_step: float | None
    transfer_us_per_step: float | None
    time_us_per_step: float
    # As nccl-tests defines it, over the transfer alone.
    bus_bytes_per_second: float | None = None


class Efficiency(Struct):
    flops_per_step: float
    bytes_per_step: float
    # Over the whole step, and while the counted operators run.
    flops_per_second: float
    flops_per_second_in_operators: float | None
    # Of the time in kernels, or with no device in operators.
    counted_share: float
    counted_in: str
    device: str | None
    peak_tflops: float | None
    mfu: float | None
    # Where sources differ.
    peak_source: str | None = None


def rate(flops: float, us: float) -> float | None:
    return round(1e6 * flops / us) if flops and us else None


def efficiency_of_a_step(
    digests: list[Digest], step_us: float, peak_tflops: float | None
) -> Efficiency | None:
    counted = [(digest, digest.compute) for digest in digests if digest.compute]
    if not counted:
        return None
    steps = sum(len(digest.steps) for digest, _ in counted)
    flops, counted_us = (sum(getattr(c, n) for _, c in counted) for n in ("flops", "counted_us"))
    device, ascend = counted[0][0].device_name, counted[0][0].ascend
    peak, source = (peak_tflops, None) if peak_tflops else known_peak(device)
    if not peak_tflops and ascend and ascend.peak_tflops:
        peak, source = ascend.peak_tflops, ascend.peak_source
    achieved = rate(flops / steps, step_us) or 0
    return Efficiency(
        flops_per_step=flops / steps,
        bytes_per_step=sum(compute.bytes for _, compute in counted) / steps,
        flops_per_second=achieved,
        flops_per_second_in_operators=rate(flops, counted_us),
        counted_share=round(counted_us / (sum(c.whole_us for _, c in counted) or 1), 4),
        counted_in="kernels" if counted[0][0].device else "operators",
        device=device,
        peak_tflops=peak,
        mfu=None if peak is None else float(f"{achieved / peak / 1e12:.4g}"),
        peak_source=source,
    )


def mean_modules(digests: list[Digest]) -> list[MeanModule]:
    """Orders the modules as a tree: each is followed by its children, the slowest first."""
    sums = _mean_step(digests, "modules", ("calls", "forward_us", "backward_us", "flops"))

    def place(name: str) -> list[tuple[float, str]]:
        levels = name.split("/")
        paths = ["/".join(levels[: depth + 1]) for depth in range(len(levels))]
        return [(-sum(sums.get(path, ())[1:3]), path) for path in paths]

    return [
        MeanModule(name, calls, forward, backward, flops, rate(flops, forward + backward))
        for name in sorted(sums, key=place)
        for calls, forward, backward, flops in [sums[name]]
    ]


def mean_collectives(digests: list[Digest]) -> list[MeanCollective]:
    sums = _mean_step(digests, "collectives", ("calls", "bytes", "wait_us", "transfer_us"))
    return [
        MeanCollective(name, calls, size, wait, transfer, round(wait + transfer, 3))
        for name, (calls, size, wait, transfer) in sums.items()
    ]


def _mean_step(
    digests: list[Digest], rows: str, columns: tuple[str, ...]
) -> dict[str, list[float]]:
    sums: dict[str, list[float]] = defaultdict(lambda: [0.0] * len(columns))
    for digest in digests:
        for row in getattr(digest, rows):
            for index, column in enumerate(columns):
                sums[row.name][index] += getattr(row, column) / len(digest.steps) / len(digests)
    return {name: [round(figure, 3) for figure in figures] for name, figures in sums.items()}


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
