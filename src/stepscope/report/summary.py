"""A report for the terminal. Three lines first: what is slow, how we know, and what to do."""

import shlex
from collections.abc import Iterator
from itertools import takewhile

from stepscope.analysis.findings.caveats import about_the_cut, cut_hides_the_answer
from stepscope.analysis.findings.rule import Finding
from stepscope.analysis.findings.sample_rule import has_enough_samples
from stepscope.analysis.history import History
from stepscope.analysis.metrics.means import MeanOperator
from stepscope.analysis.model.digest import PHASES, Digest
from stepscope.analysis.report import Report
from stepscope.analysis.trace_files import TraceFile
from stepscope.base.stderr import printable
from stepscope.base.units import duration_us, shortened, size
from stepscope.report.memory_view import snapshot_text
from stepscope.report.model_view import collectives_text, efficiency_text, flops, modules_text
from stepscope.report.process_view import no_fault_text, processes_text
from stepscope.report.run_view import headline, run_text
from stepscope.report.text import SHARES, left_out, shares, sparkline, table
from stepscope.store.ranks import named_ranks, rank_text

_MOST_RANKS = 8
_BAR_WIDTH = 30


def summary(report: Report, top: int = 10) -> str:
    return "\n\n".join(filter(None, _sections(report, top)))


def _sections(report: Report, top: int) -> Iterator[str]:
    notes = [f"Note: {note}" for note in report.notes[:top]]
    notes = [*map(printable, notes), *left_out(len(report.notes), top, "more notes")]
    unread = [printable(f"Not read: {problem}") for problem in report.problems[:top]]
    unread += left_out(len(report.problems), top, "more that were not read")
    trouble = list(takewhile(lambda finding: finding.share_of is None, report.findings))
    yield from map(finding_text, trouble)
    if report.about == "run":
        yield printable(headline(report.run)) if report.run else "The run has no steps on record."
    yield from map(finding_text, report.findings[len(trouble) :])
    if report.about == "run" and report.run:
        yield run_text(report.run, top)
    if report.processes and not report.findings:
        yield printable(verdict_without_findings(report))
    yield from processes_text(report.processes, top)
    if not report.ranks:
        yield from (snapshot_text(snapshot, top) for snapshot in report.snapshots)
        yield _history(report.history, top)
        yield "\n".join([*unread, *notes])
        return
    if not report.findings and not report.processes:
        yield printable(verdict_without_findings(report))
    yield "\n".join(unread)
    yield "" if report.processes else _phases(report)
    yield _sampled(report.ranks)
    yield _ranks(report)
    yield _devices(report.ranks)
    yield collectives_text(report)
    yield efficiency_text(report.efficiency)
    each = "in all" if report.processes else "a step"
    yield modules_text(report.modules, top + 2, each)
    operators = [operator for operator in report.operators if operator.kind != "range"]
    yield _operators(f"Top operators, {each}", operators, top)
    ranges = [operator for operator in report.operators if operator.kind == "range"]
    yield _operators(f"Top ranges, {each}", sorted(ranges, key=lambda r: -r.total_us_per_step), top)
    yield _operators(f"Top kernels, {each}", report.kernels, top)
    yield _memory(report.ranks)
    yield from (snapshot_text(snapshot, top) for snapshot in report.snapshots[:_MOST_RANKS])
    yield _history(report.history, top) if report.history and report.history.events else ""
    yield printable(headline(report.run)) if report.run and report.about != "run" else ""
    yield "\n".join(notes)
    suspects = [rank for finding in report.findings for rank in finding.ranks]
    traces = sorted(report.traces, key=lambda trace: [*suspects, trace.rank].index(trace.rank))
    for trace in traces[:1]:
        yield printable(f"The timeline of rank {trace.rank}: {way_to_perfetto(trace)}")


def way_to_perfetto(trace: TraceFile) -> str:
    if trace.typical_step is None:
        return f"drag {trace.path} into ui.perfetto.dev"
    return shlex.join(["stepscope", "cut", trace.path, "--step", str(trace.typical_step), "--open"])


def verdict_without_findings(report: Report) -> str:
    if report.processes:
        return no_fault_text(report.processes)
    if not report.ranks:
        return "No known fault stands out." + " A capture sees more." * (report.about == "run")
    if cut := next(filter(cut_hides_the_answer, report.ranks), None):
        return f"Inconclusive. {about_the_cut(cut)}"
    largest = max(report.phases_us, key=report.phases_us.__getitem__)
    share = report.phases_us[largest] / (report.step_us or 1)
    part = "outside any known phase" if largest == "other" else f"in {_words(largest)}"
    step = duration_us(report.step_us)
    if all(map(has_enough_samples, report.ranks)):
        return f"No known fault stands out. A step takes {step}, {share:.0%} of it {part}."
    missing = (
        "too few stack samples" if any(d.sampled for d in report.ranks) else "no stack samples"
    )
    return (
        f"No known fault stands out. A step takes {step}, {share:.0%} of it {part}. There are "
        f"{missing} to rule out slow Python code; a default `stepscope capture` takes them."
    )


def scope(report: Report) -> str:
    if processes := report.processes:
        return f"{processes[0].seconds:.3g} s of {named_ranks(each.rank for each in processes)}"
    if not report.ranks:
        return f"run {report.run.name}" if report.run else "no steps"
    steps = {step.step for digest in report.ranks for step in digest.steps if step.step is not None}
    which = (
        f"step{'s' * (len(steps) > 1)} {shortened(rank_text(steps), 60)}" if steps else "the trace"
    )
    return f"{which} on {named_ranks(digest.rank for digest in report.ranks)}"


def finding_text(finding: Finding) -> str:
    share = f"{finding.share:.{0 if finding.share >= 0.01 else 1}%}"
    lines = (
        finding.summary + (f": {share} of the {finding.share_of}." if finding.share_of else "."),
        f"  Evidence: {finding.evidence}",
        f"  Remedy: {finding.remedy}",
        *[f"  Called as: {' > '.join(finding.call_path)}"] * (len(finding.call_path) > 1),
    )
    return "\n".join(map(printable, lines))


def _words(key: str) -> str:
    return key.replace("_", " ")


def _phases(report: Report) -> str:
    share_of = {phase: time / (report.step_us or 1) for phase, time in report.phases_us.items()}
    rows = [
        (
            _words(phase),
            duration_us(report.phases_us[phase]),
            f"{s:.0%}",
            "#" * round(s * _BAR_WIDTH),
        )
        for phase, s in share_of.items()
    ]
    header = ("Step time", duration_us(report.step_us), "", f"mean of {scope(report)}")
    return table(header, rows, left=(0, 3))


def _sampled(digests: list[Digest]) -> str:
    """For the rank that waits least for the others."""
    digest = min(digests, key=lambda digest: digest.mean_us("communication"))
    if (sampled := digest.sampled) is None or not has_enough_samples(digest):
        return ""

    def parts(times_us: dict[str, float]) -> str:
        largest = sorted(times_us.items(), key=lambda part: -part[1])
        shares = [(_words(name), us / sampled.step_us) for name, us in largest]
        return ", ".join(f"{name} {share:.0%}" for name, share in shares if share >= 0.01)

    return (
        f"By {sampled.count} stack samples of {sampled.steps} steps on rank {digest.rank}, a step "
        f"takes {duration_us(sampled.step_us)}:\n  {parts(sampled.activities_us)}\n"
        f"  {parts(sampled.states_us)}"
    )


def _notable(digests: list[Digest]) -> list[Digest]:
    """Those that wait least for the others."""
    by_wait = sorted(digests, key=lambda d: d.phase_us("communication") / len(d.steps))
    return digests if len(digests) <= _MOST_RANKS else by_wait[:_MOST_RANKS]


def _ranks(report: Report) -> str:
    if len(report.ranks) < 2:
        return ""
    rows = [
        (d.rank, *(duration_us(d.mean_us(phase)) for phase in (None, *PHASES)))
        for d in _notable(report.ranks)
    ]
    more = len(report.ranks) - len(rows)
    footer = f"\n... and {more} more, which wait longer for the others" if more else ""
    return table(("Rank", "step", *map(_words, PHASES)), rows, left=()) + footer


def _devices(digests: list[Digest]) -> str:
    rows = []
    for digest in _notable(digests):
        if (device := digest.device) is None:
            continue
        parts = (device.compute_us, device.communication_us, device.memory_us, device.idle_us)
        causes = sorted(device.idle_causes_us.items(), key=lambda item: -item[1])[:2]
        rows.append(
            (
                digest.rank
                if digest.device_id is None
                else f"{digest.rank}, device {digest.device_id}",
                duration_us(device.span_us),
                *(f"{part / (device.span_us or 1):.0%}" for part in parts),
                "-" if device.comm_overlap_pct is None else f"{device.comm_overlap_pct:.0f}%",
                duration_us(device.median_launch_delay_us),
                ", ".join(f"{_words(cause)} {us / device.idle_us:.0%}" for cause, us in causes),
            )
        )
    header = ("Device of rank", "span", "compute", "comm.", "memory", "idle", "overlap")
    return table((*header, "launch delay", "idle for"), rows, left=(8,)) if rows else ""


def _operators(title: str, operators: list[MeanOperator], top: int) -> str:
    rows = [
        (
            shortened(operator.name, 52),
            duration_us(operator.self_us_per_step),
            duration_us(operator.total_us_per_step),
            f"{operator.calls_per_step:.4g}",
            " ".join(
                filter(
                    None,
                    (
                        flops(operator.flops_per_second, "FLOP/s"),
                        shortened(operator.shapes, 44),
                        operator.source[-60:],
                    ),
                )
            ),
        )
        for operator in operators[:top]
    ]
    header = (title, "self", "total", "calls", "")
    lines = [table(header, rows, left=(0, 4)), *left_out(len(operators), top, "smaller ones")]
    return "\n".join(lines) if rows else ""


def _history(history: History | None, top: int) -> str:
    if history is None:
        return ""
    rows = [
        (
            rank.rank,
            rank.steps,
            sparkline([point[1] for point in rank.points[:: len(rank.points) // 40 + 1]]),
            *map(duration_us, rank.recent_us),
            *shares(rank.median_us),
        )
        for rank in history.ranks[:_MOST_RANKS]
    ]
    header = ("Step log of rank", "steps", "step time", "last: median", "p95", *SHARES)
    events = [f"step {e.step}, {named_ranks(e.ranks)}: {e.message}" for e in history.events[-top:]]
    more_ranks = left_out(len(history.ranks), _MOST_RANKS, "more ranks")
    earlier = left_out(len(history.events) + history.events_left_out, len(events), "earlier events")
    return "\n".join(
        [table(header, rows, left=(2,)), *more_ranks, *map(printable, events), *earlier]
    )


def _memory(digests: list[Digest]) -> str:
    peaks = [(digest.memory[0], digest.rank) for digest in digests if digest.memory]
    if not peaks:
        return ""
    peak, rank = max(peaks, key=lambda pair: pair[0].peak_bytes)
    header = (f"Peak memory, on {peak.device} of rank {rank}", size(peak.peak_bytes))
    return table(
        header, [(shortened(h.name, 60), size(h.bytes)) for h in peak.holders[:5]], left=(0,)
    )
