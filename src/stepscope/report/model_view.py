"""How well the model runs, for the terminal."""

from stepscope.analysis.metrics.efficiency import Efficiency, MeanModule
from stepscope.analysis.report import Report
from stepscope.base.units import duration_us, shortened, size
from stepscope.report.text import table

_TOO_LITTLE = 0.05
_ABOVE_THE_PEAK = ": that peak is for 16 bits, and the count includes what a causal mask skips."


def flops(count: float | None, unit: str = "FLOP") -> str:
    if not count:
        return ""
    power = min((len(f"{count:.0f}") - 1) // 3, 5)
    return f"{count / 1000**power:.4g} {' kMGTP'[power].strip()}{unit}"


def efficiency_text(found: Efficiency | None) -> str:
    if found is None:
        return ""
    covered = f"{found.counted_share:.0%} of the time in {found.counted_in}"
    if found.counted_share < _TOO_LITTLE:
        return f"FLOPs are counted for only {covered}, which says nothing of the step."
    if found.mfu is None:
        against = "For the MFU, give --peak-tflops."
    else:
        against = f"That is an MFU of {found.mfu:.1%} at a peak of {found.peak_tflops:g} TFLOP/s"
        against += _ABOVE_THE_PEAK if found.mfu > 1 else "."
    return (
        f"The counted operators do {flops(found.flops_per_step)} a step, or "
        f"{flops(found.flops_per_second, 'FLOP/s')}, and take {covered}. {against}"
    )


def modules_text(modules: list[MeanModule], most: int, each: str = "a step") -> str:
    times = {m.name: m.forward_us_per_step + m.backward_us_per_step for m in modules}
    shown = set(sorted(times, key=lambda name: (-times[name], name.count("/")))[:most])
    rows = [
        (
            shortened("  " * module.name.count("/") + module.name.rpartition("/")[2], 60),
            duration_us(module.forward_us_per_step),
            duration_us(module.backward_us_per_step),
            f"{module.calls_per_step:.4g}",
            flops(module.flops_per_second, "FLOP/s"),
        )
        for module in modules
        if module.name in shown
    ]
    more = f"\n... and {len(modules) - len(rows)} smaller" * (len(modules) > len(rows))
    header = (f"Modules, {each}", "forward", "backward", "calls", "")
    return table(header, rows, left=(0,)) + more if rows else ""


def collectives_text(report: Report) -> str:
    rows = [
        (
            each.name,
            f"{each.calls_per_step:.4g}",
            size(round(each.bytes_per_step) or None),
            duration_us(each.time_us_per_step),
            duration_us(each.wait_us_per_step),
            duration_us(each.transfer_us_per_step),
            f"{each.bus_bytes_per_second / 1e9:.3g} GB/s" if each.bus_bytes_per_second else "-",
        )
        for each in report.collectives
    ]
    header = (
        "Collectives, a step",
        "calls",
        "size",
        "time",
        "waiting",
        "transfer",
        "bus bandwidth",
    )
    return table(header, rows, left=(0,)) if rows else ""
