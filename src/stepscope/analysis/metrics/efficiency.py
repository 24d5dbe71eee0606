"""How well the model runs on a mean rank: its modules, its FLOP/s and its MFU."""

from collections import defaultdict

from msgspec import Struct

from stepscope.analysis.model.digest import Digest
from stepscope.analysis.model.peaks import known_peak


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


def of_a_step(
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
