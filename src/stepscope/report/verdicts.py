"""The sentences on a finding, a run, its efficiency and its roles, which all forms share."""

from stepscope.analysis.ledger.start_up import Start
from stepscope.analysis.metrics.means import Efficiency
from stepscope.analysis.metrics.role_times import RoleLanes
from stepscope.analysis.model.finding import Finding
from stepscope.analysis.run.changes import Throughput
from stepscope.analysis.run.summary import Run
from stepscope.report.text import left_out, table
from stepscope.util.stderr import printable
from stepscope.util.wording import clock, counted, duration, duration_us, shortened

# A finding for the terminal.


def headline_of(finding: Finding) -> str:
    share = f": {finding.share:.0%} of the {finding.share_of}" if finding.share_of else ""
    low, high = f"{finding.share_low:.0%}", f"{finding.share_high:.0%}"
    if share and low != high:
        share += f" ({low} to {high})"
    return f"{finding.summary}{share}."


def accepted_line(finding: Finding) -> str:
    because = finding.accepted_because
    return headline_of(finding) + (f" The reason: {because.rstrip('.')}." if because else "")


def finding_text(finding: Finding) -> str:
    lines = (
        headline_of(finding),
        f"  Evidence: {finding.evidence}",
        f"  Remedy: {finding.remedy}",
        *([f"  Called as: {' > '.join(finding.call_path)}"] if len(finding.call_path) > 1 else []),
    )
    return "\n".join(map(printable, lines))


# How well the model runs, in one sentence.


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
        against = "The device's peak is not known. For the MFU, give --peak-tflops."
    else:
        against = f"That is an MFU of {found.mfu:.1%} at a peak of {found.peak_tflops:g} TFLOP/s"
        against += _ABOVE_THE_PEAK if found.mfu > 1 else "."
        if found.peak_source:
            against += f" That peak is from {found.peak_source}."
    return (
        f"The counted operators do {flops(found.flops_per_step)} a step, or "
        f"{flops(found.flops_per_second, 'FLOP/s')}, and take {covered}. {against}"
    )


# The verdict on a run, for the terminal.


_BAR_WIDTH = 30
_NAMED_IN_THE_HEADLINE = 4


def headline(run: Run) -> str:
    large = [part for part in run.parts if run.share(part.name) >= 0.005][:_NAMED_IN_THE_HEADLINE]
    parts = ", ".join(f"{run.share(part.name):.0%} {part.name}" for part in large)
    changes = len(run.changes)
    pace = (
        f"The step time changed {changes} times."
        if changes
        else "The step time had no lasting change."
    )
    pace = "The step time changed once." if changes == 1 else pace
    return f"The run has taken {duration(run.wall_s)} for {run.steps:,} steps: {parts}. {pace}"


def start_up_text(start: Start | None, top: int) -> str:
    if start is None or not start.parts:
        return ""
    rows = [
        (shortened(part.name, 70), duration(part.seconds), f"{part.seconds / start.seconds:.0%}")
        for part in start.parts[:top]
    ]
    title = "Start-up, just now" if start.is_a_glimpse else "Start-up"
    lines = [
        table((f"{title}, on rank {start.rank}", duration(start.seconds), ""), rows, left=(0,))
    ]
    return "\n".join([*lines, *left_out(len(start.parts), top, "smaller parts")])


def throughput_text(found: Throughput | None) -> str:
    if found is None:
        return ""
    rates = {"sample": found.samples_per_s, "token": found.tokens_per_s}
    said = " and ".join(f"{rate:,.1f} {unit}s" for unit, rate in rates.items() if rate)
    size = counted(round(found.samples_per_step), "sample")
    noise = f" (±{found.noise_pct:.0f}%, as batches vary)" if found.noise_pct >= 1 else ""
    return (
        f"Throughput on a rank: {said} a second. That is {size} in a step{noise}, "
        f"and a step every {duration_us(found.step_us)} on average, long ones included."
    )


def run_text(run: Run, top: int) -> str:
    rows = [
        (
            shortened(part.name, 50),
            duration(part.seconds),
            f"{run.share(part.name):.0%}",
            part.count or "",
            "#" * round(run.share(part.name) * _BAR_WIDTH),
        )
        for part in run.parts[:top]
    ]
    header = (
        "Wall time",
        duration(run.wall_s),
        "",
        "times",
        f"rank {run.rank}, from {clock(run.started)}",
    )
    lines = [table(header, rows, left=(0, 4)), *left_out(len(run.parts), top, "smaller parts")]
    median, p95 = duration_us(run.median_us), duration_us(run.p95_us)
    said = [f"All steps: median {median}, 95th percentile {p95}."]
    if device := run.device:
        phases = ", ".join(f"{name} {duration_us(us)}" for name, us in device.phases_us.items())
        idle = duration_us(device.most_idle_us())
        said.append(f"An ordinary step on the device: {phases}. It idles for {idle} at most.")
    said += left_out(len(run.changes), top, "earlier changes")
    said += [
        f"{clock(change.time)}, step {change.step}: from {duration_us(change.before_us)} to "
        f"{duration_us(change.after_us)}, in {change.phase.replace('_', ' ')}"
        for change in run.changes[-top:]
    ]
    said += left_out(len(run.restarts), top, "earlier restarts")
    said += [
        f"Restart: run {restart.run} took its last step at {clock(restart.time)}, and "
        f"{duration(restart.lost_s)} were lost until the next launch took its first"
        + (f"; {restart.repeated_steps} steps were taken again." if restart.repeated_steps else ".")
        for restart in run.restarts[-top:]
    ]
    said += left_out(len(run.captures), top, "earlier captures")
    said += [f"Capture: {capture}" for capture in run.captures[-top:]]
    return "\n".join([*lines, *map(printable, said)])


_SHADES = "·░▒▓█"


def lanes_text(lanes: RoleLanes | None) -> str:
    """Renders the roles of a job over one iteration, for the terminal."""
    if lanes is None:
        return ""
    rows = [
        (
            name,
            "".join(" " if s is None else _SHADES[round(s * (len(_SHADES) - 1))] for s in shares),
        )
        for name, shares in lanes.working.items()
    ]
    title = (
        f"One iteration of {duration_us(lanes.iteration_us)}, as the mean of {lanes.iterations} "
        f"({_SHADES[-1]} all work, {_SHADES[0]} all wait):"
    )
    return f"{title}\n{table(rows[0], rows[1:], left=(0, 1))}"
