"""The report: every rank's digest, and what they say together."""

import os
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from stepscope.analysis import tables, trace_files
from stepscope.analysis.across import merge
from stepscope.analysis.across.lanes import Lanes
from stepscope.analysis.findings import registry
from stepscope.analysis.findings.caveats import caveats
from stepscope.analysis.findings.rule import Finding
from stepscope.analysis.history import History
from stepscope.analysis.metrics import efficiency, means, windows
from stepscope.analysis.metrics.efficiency import Efficiency, MeanCollective, MeanModule
from stepscope.analysis.metrics.means import MeanOperator
from stepscope.analysis.metrics.stragglers import Straggler
from stepscope.analysis.model.digest import Digest
from stepscope.analysis.no_steps import verdict as no_steps
from stepscope.analysis.no_steps.verdict import SampledProcess
from stepscope.analysis.pipeline import digests_of
from stepscope.analysis.readers import sources
from stepscope.analysis.readers.json_stream import NotATrace, Progress
from stepscope.analysis.run import charts, context, record, verdict
from stepscope.analysis.run.charts import RunChart
from stepscope.analysis.run.record import Record
from stepscope.analysis.run.verdict import Run
from stepscope.analysis.trace_files import TraceFile
from stepscope.analysis.trouble import files, leaks, live
from stepscope.analysis.trouble.snapshots import Snapshot
from stepscope.errors import StepscopeError, describe
from stepscope.process_pool import map_in_pool

VERSION = 1
_WORTH_A_POOL = 20 << 20


class Report(Struct):
    version: int
    path: str
    findings: list[Finding]
    step_us: float
    phases_us: dict[str, float]
    straggler: Straggler | None
    operators: list[MeanOperator]
    kernels: list[MeanOperator]
    # Where a figure may mislead, and the files that could not be read.
    notes: list[str]
    problems: list[str]
    ranks: list[Digest]
    # From the step log of the run, where that can be found.
    history: History | None
    modules: list[MeanModule] = []
    # None where the trace has no shapes to count FLOPs from.
    efficiency: Efficiency | None = None
    collectives: list[MeanCollective] = []
    # "run" for a control folder, "samples" for processes that were sampled by the clock, and
    # otherwise "traces".
    about: str = "traces"
    run: Run | None = None
    snapshots: list[Snapshot] = []
    traces: list[TraceFile] = []
    # Those that were sampled by the clock, with no steps.
    processes: list[SampledProcess] = []
    # For the page only.
    run_chart: RunChart | None = None
    lanes: Lanes | None = None

    def to_dict(self) -> dict[str, Any]:
        """What `stepscope report --json` prints."""
        ranks = [replace(digest, exchange=None) for digest in self.ranks]
        document: dict[str, Any] = msgspec.to_builtins(
            replace(self, run_chart=None, lanes=None, ranks=ranks)
        )
        del document["run_chart"], document["lanes"]
        for process in document["processes"]:
            del process["flame"]
        for rank in document["ranks"]:
            del (
                rank["version"],
                rank["flame"],
                rank["measured"],
                rank["recorded_ns"],
                rank["exchange"],
            )
            if rank["sampled"] is not None:
                del rank["sampled"]["flame"], rank["sampled"]["causes"]
        return document

    def tables(self) -> dict[str, list[dict[str, Any]]]:
        """Flat rows, by the name of the table. `pandas.DataFrame(rows)` takes each."""
        return tables.flatten(self.ranks, self.findings)


def analyse(
    path: str | os.PathLike[str],
    *,
    processes: int = 1,
    on_progress: Callable[[float, str], None] = lambda share, name: None,
    peak_tflops: float | None = None,
    run: str | None = None,
) -> Report:
    """Report on a control folder, a capture, or any Kineto traces or Ascend results."""
    found = sources.find(Path(path))
    recorded = record.in_control_folder(Path(path), run)
    if recorded is not None:
        ours = [source for source in found.sources if source.parent.name.startswith(recorded.run)]
        found = sources.Found(Path(path), ours, found.notes * bool(ours))
    return analyse_found(found, processes, on_progress, peak_tflops, recorded)


def analyse_found(
    found: sources.Found,
    processes: int,
    on_progress: Callable[[float, str], None],
    peak_tflops: float | None = None,
    recorded: Record | None = None,
) -> Report:
    """With `recorded`, it is about that run."""
    about = "traces" if recorded is None else "run"
    dumps = files.Read() if recorded else files.read(found.folder)
    found.sources = [source for source in found.sources if source not in dumps.paths]
    by_source, problems = {}, dumps.problems
    outcomes = _digest_all(found.sources, processes, on_progress)
    for source, outcome in zip(found.sources, outcomes, strict=True):
        if isinstance(outcome, list):
            by_source[source] = outcome
        elif not isinstance(outcome, NotATrace) or source == found.folder or "trace" in source.name:
            problems.append(f"{source}: {describe(outcome)}.")
    digests, chosen = windows.newest_of_each_job(by_source)
    beside = [sources.samples_path(source) for source in by_source if not recorded]
    timed = no_steps.judge([*found.samples, *beside], problems)
    has_more = bool(dumps.findings or dumps.snapshots or dumps.notes or timed)
    if problems and not digests and not has_more:
        raise StepscopeError(" ".join(problems[:5]))
    recorded = recorded or (None if timed else record.of_a_capture(found.folder))
    past = None if recorded is None else recorded.history
    if not digests and recorded is None and not has_more:
        raise StepscopeError(
            f"{found.folder} holds no Kineto trace, Ascend result or step log, and no "
            "flight-recorder dump or memory snapshot."
        )
    digests.sort(key=lambda digest: digest.rank)
    straggler, phases = means.straggler(digests), means.mean_phases(digests)
    if not digests and past is not None:
        straggler = past.straggler
    mixed = len({(digest.rank, digest.device_id) for digest in digests}) < len(digests)
    merged, findings = merge.merge(digests, past), registry.find(digests, straggler)
    if merged.findings is not None:
        others = [finding for finding in findings if finding.kind not in merge.KINDS]
        findings = _with_their_causes_behind(merged.findings, others)
    report = Report(
        version=VERSION,
        path=_valid(str(found.folder)),
        findings=findings,
        step_us=round(sum(phases.values()), 3),
        phases_us=phases,
        straggler=straggler,
        operators=means.mean_operators(digests, lambda digest: digest.operators),
        kernels=means.mean_operators(digests, lambda digest: digest.kernels),
        notes=[
            *map(
                _valid,
                [*dumps.notes, *merged.notes, *found.notes, *chosen, *_several_devices(digests)],
            ),
            *["Several traces have the same rank, so ranks are not compared."] * mixed,
            *map(_valid, caveats(digests) if digests else []),
        ],
        problems=list(map(_valid, problems)),
        ranks=digests,
        history=past,
        modules=efficiency.mean_modules(digests),
        efficiency=efficiency.of_a_step(digests, peak_tflops),
        collectives=efficiency.mean_collectives(digests) or merged.collectives,
        lanes=merged.lanes,
        about=about,
        traces=trace_files.of(by_source, digests),
        snapshots=dumps.snapshots,
    )
    if timed is not None:
        _add_the_processes(report, timed)
    if recorded is not None and (recorded.tables or recorded.timelines):
        _add_the_run(report, recorded)
    report.findings[:0] = dumps.findings
    _add_trouble(report, recorded, found.folder)
    return report


def _with_their_causes_behind(across: list[Finding], others: list[Finding]) -> list[Finding]:
    """What only a slow rank has is the cause of the others' wait, and is told with that."""
    for finding in across:
        if finding.kind in ("straggler", "pipeline_stage"):
            own = [each for each in others if set(each.ranks) <= set(finding.ranks)]
            others = [f for f in others if f not in own or not f.where or f.where != finding.where]
            for each in own:  # The job gains no more than the others wait.
                each.saving_us = min(each.saving_us or 0, finding.saving_us or 0)
    return registry.by_saving(across + others)


def _add_the_processes(report: Report, timed: no_steps.Verdict) -> None:
    """Their trace, if any, has idle time in its one step, which would mislead the trace's rules."""
    report.about, report.processes = "samples", timed.processes
    report.findings, report.straggler = timed.findings, None
    whole = "In the trace's figures, the whole of it counts as one step." * bool(report.ranks)
    report.notes = list(map(_valid, filter(None, [*timed.notes, whole])))


def _add_trouble(report: Report, recorded: Record | None, folder: Path) -> None:
    """What ends a job comes before what slows it."""
    is_the_run = report.about == "run"
    captures = list(map(Path, report.run.captures if report.run else ())) + [folder] * (
        not is_the_run
    )
    found = leaks.about_leaks(recorded, captures, [digest.rank for digest in report.ranks])
    first = [finding for finding, is_urgent in found if is_urgent]
    last = [finding for finding, is_urgent in found if not is_urgent]
    if recorded is not None and is_the_run:
        trends = {
            each.rank: leaks.trend(each)
            for each in leaks.series_of(recorded)
            if each.holder == "host"
        }
        ending, survived = live.about(recorded.control, recorded.statuses, trends)
        first = [*ending, *first, *survived]
        if any(finding.kind == "hang" for finding in ending):  # Its last pause is the hang itself.
            report.findings = [f for f in report.findings if f.share_of != "run"]
    report.findings = [*first, *report.findings, *last]


def _add_the_run(report: Report, recorded: Record) -> None:
    run, findings, notes = verdict.judge(recorded)
    report.run = run
    for timeline in recorded.timelines:
        if timeline.header.rank == run.rank:
            report.run_chart = charts.chart(timeline, run)
    if report.about != "run":
        findings, notes = context.for_a_capture(recorded, run, findings, report.ranks)
    report.findings = context.joined(report.findings, findings)
    report.notes[:0] = map(_valid, notes)


def _several_devices(digests: list[Digest]) -> list[str]:
    counts = Counter(digest.source for digest in digests if digest.device_id is not None)
    return [
        f"{source} holds {count} devices. Each has figures of its own, and the step is their mean."
        for source, count in counts.items()
        if count > 1
    ]


def _valid(text: str) -> str:
    """A file's name need not be Unicode."""
    return text.encode(errors="replace").decode()


def _digest_all(
    paths: list[Path], processes: int, on_progress: Callable[[float, str], None]
) -> Iterator[list[Digest] | Exception]:
    def tell(index: int, share: float) -> None:
        on_progress((index + share) / len(paths), paths[index].name)

    unread = [p for p in paths if not ((stored := sources.digest_path(p)) and stored.exists())]
    if min(processes, len(unread)) < 2 or sum(map(_weight, unread)) < _WORTH_A_POOL:
        yield from (_try(path, partial(tell, index)) for index, path in enumerate(paths))
        return
    killed = StepscopeError("the process that read it was killed, perhaps for memory")
    for index, outcome in enumerate(map_in_pool(_try, paths, min(processes, len(unread)))):
        tell(index, 1)
        yield outcome or killed


def _weight(path: Path) -> int:
    if not path.is_file():
        return _WORTH_A_POOL
    return path.stat().st_size * (15 if path.suffix == ".gz" else 1)


def _try(source: Path, on_progress: Progress = lambda share: None) -> list[Digest] | Exception:
    try:
        return digests_of(source, on_progress)
    except (OSError, StepscopeError) as error:
        return error
    except MemoryError:
        return StepscopeError("there is too little memory to read it. Try --jobs 1, or fewer steps")
