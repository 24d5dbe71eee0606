"""The report: the ranked findings, and the figures that they rest on."""

import os
import re
import shlex
from collections.abc import Callable, Sequence
from importlib import import_module
from itertools import product
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from stepscope.analysis import acceptance, advisers, files, ranking, tables
from stepscope.analysis.caveats import about_the_run, caveats
from stepscope.analysis.collect import collect
from stepscope.analysis.evidence import Evidence
from stepscope.analysis.files import TraceFile
from stepscope.analysis.ledger.start_up import Start
from stepscope.analysis.ledger.table import Table
from stepscope.analysis.metrics import means, role_times
from stepscope.analysis.metrics.means import Efficiency, MeanCollective, MeanModule, MeanOperator
from stepscope.analysis.metrics.role_times import RoleLanes, RoleTime
from stepscope.analysis.metrics.stragglers import Straggler
from stepscope.analysis.model.digest import Digest, Sampled
from stepscope.analysis.model.finding import UNPRINTED, Basis, Finding
from stepscope.analysis.processes import SampledProcess, WaitingGroup, waiting_groups
from stepscope.analysis.ranks import totals
from stepscope.analysis.ranks.totals import Lanes
from stepscope.analysis.read import numerics, run_record, sources, trouble
from stepscope.analysis.read.numerics import ModuleValues
from stepscope.analysis.read.run_record import RunRecord
from stepscope.analysis.read.step_log import History
from stepscope.analysis.read.torch_dumps import Snapshot
from stepscope.analysis.rules import registry
from stepscope.analysis.run import summary
from stepscope.analysis.run.changes import Throughput, throughput
from stepscope.analysis.run.summary import Run, RunChart
from stepscope.classify import Place
from stepscope.store import bundle, remote
from stepscope.store.control import ControlFolder
from stepscope.store.job_facts import Compiler, Work
from stepscope.store.numerics import Inspection
from stepscope.store.samples import Frame
from stepscope.store.status import Status
from stepscope.util.stderr import as_unicode

VERSION = 1
_OF_OTHER_ROLES = (Basis.ROLES, Basis.ANOTHER_ROLE)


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
    # "run" for a control folder, "samples" for processes that were sampled by the clock,
    # "values" for a window with numerics, and otherwise "traces".
    about: str = "traces"
    run: Run | None = None
    snapshots: list[Snapshot] = []
    traces: list[TraceFile] = []
    # Those that were sampled by the clock, with no steps.
    processes: list[SampledProcess] = []
    # The kinds of finding for which there was no evidence to look at.
    not_looked_for: list[str] = []
    # What takes the host's time where nothing is known of the device, and so may cost nothing.
    suspects: list[Finding] = []
    # These three are of the first rank. The throughput is at the capture's pace, or at the last.
    throughput: Throughput | None = None
    environment: dict[str, str] = {}
    compiler: Compiler | None = None
    # Of a job with several.
    roles: list[RoleTime] = []
    role_lanes: RoleLanes | None = None
    # Why a job that is not in trouble takes no step just now.
    pause: str | None = None
    # Where the time goes. `step_us`, `phases_us` and the findings' figures are read from it.
    ledger: Table | None = None
    # The time before the first step, by the user's lines.
    start_up: Start | None = None
    # What windows saw of the values: by rank, and by module for the rank that is most at fault.
    inspections: list[Inspection] = []
    module_values: list[ModuleValues] = []
    # The findings that the job's config accepts, and the job's control folder.
    accepted: list[Finding] = []
    control: str | None = None
    # For `compare` only: the counts of a step's work.
    work: list[Work] = []
    # For the page only.
    run_chart: RunChart | None = None
    lanes: Lanes | None = None
    waiting: list[WaitingGroup] = []
    source_files: dict[str, str] = {}
    hot_places: list[Place] = []

    def to_dict(self) -> dict[str, Any]:
        """Gives what `stepscope report --json` prints."""
        document: dict[str, Any] = msgspec.to_builtins(replace(self, run_chart=None, lanes=None))
        sampled = [rank["sampled"] for rank in document["ranks"] if rank["sampled"]]
        findings = [each for key in ("findings", "accepted", "suspects") for each in document[key]]
        parts = {Finding: findings, Digest: document["ranks"], Sampled: sampled}
        parts |= {SampledProcess: document["processes"], Report: [document]}
        for kind, documents in parts.items():
            for each, name in product(documents, NOT_PRINTED[kind]):
                del each[name]
        return document

    # A notebook calls these two by their names. The views stand above the analysis, so they are
    # loaded only then.

    def __repr__(self) -> str:
        return str(import_module("stepscope.report.sections").first_sentence(self))

    def _repr_html_(self) -> str:
        return str(import_module("stepscope.report.page").in_a_frame(self))

    def tables(self) -> dict[str, list[dict[str, Any]]]:
        """Gives flat rows, by the name of the table. `pandas.DataFrame(rows)` takes each."""
        return tables.flatten(self.ranks, self.findings, self.ledger)


NOT_PRINTED: dict[type, tuple[str, ...]] = {
    Report: ("run_chart", "lanes", "waiting", "source_files", "hot_places", "work"),
    Finding: UNPRINTED,
    Digest: ("version", "flame", "measured", "recorded_ns", "exchange"),
    Sampled: ("flame", "stacks", "trace", "causes"),
    SampledProcess: ("flame",),
}


def analyse(
    path: str | os.PathLike[str],
    *,
    processes: int = 1,
    on_progress: Callable[[float, str], None] = lambda share, name: None,
    peak_tflops: float | None = None,
    run: str | None = None,
) -> Report:
    """Reports on a control folder, a capture, a bundle, or any Kineto traces or Ascend results."""
    path = remote.copy_of(os.fspath(path)) if remote.is_url(path) else Path(path)
    path = bundle.unpack(path) if bundle.is_one(path) else path
    found = sources.find(path)
    recorded = run_record.in_control_folder(path, run)
    if recorded is not None:
        ours = [source for source in found.sources if source.parent.name.startswith(recorded.run)]
        found = sources.Sources(path, ours, found.notes if ours else [])
    return analyse_found(found, processes, on_progress, peak_tflops, recorded)


def of_a_run(control: ControlFolder, run: str, statuses: Sequence[Status]) -> Report:
    """Reports on a run whose statuses are read already. It leaves the run's captures out."""
    record = run_record.read(control, run, statuses)
    return analyse_found(sources.Sources(control.path), 1, lambda share, name: None, None, record)


def analyse_found(
    found: sources.Sources,
    processes: int,
    on_progress: Callable[[float, str], None],
    peak_tflops: float | None = None,
    recorded: RunRecord | None = None,
) -> Report:
    """Analyses the sources that were found. With `recorded`, it is about that run."""
    collected = collect(found, recorded, processes, on_progress)
    evidence, digests, calls = collected.evidence, collected.traces, collected.calls
    verdict, run = ranking.judge(evidence), evidence.run
    findings, table = verdict.findings, verdict.ledger.table(verdict.findings)
    notes = [
        *collected.notes,
        *caveats(evidence, verdict.ledger, findings, digests),
        *verdict.notes,
    ]
    control = collected.control
    entries = acceptance.entries_in(control, notes) if control else []
    notes += acceptance.unknown_kinds(entries, kinds())
    folder = remote.shown(control.path) if control and not bundle.root_of(control.path) else None
    findings, accepted = acceptance.split([_with_the_folder(f, folder) for f in findings], entries)
    notes += acceptance.near_misses(findings, entries)
    hot_places = files.hot_places(evidence)
    counted_work = [each for each in run.work if each.is_known] if run else []
    phases = {
        phase: round(us, 3) for phase, us in verdict.ledger.phases_us.items() if table.step_us
    }
    sampled = advisers.KINDS if evidence.samples else ()
    drawn = (
        totals.lanes_of_a_typical_step(calls.calls, calls.matches, at_fault(findings))
        if calls
        else None
    )
    offsets = (
        dict(zip(calls.calls.ranks, calls.calls.offsets.tolist(), strict=True)) if calls else {}
    )
    return Report(
        version=VERSION,
        path=as_unicode(remote.shown(found.folder)),
        findings=findings,
        step_us=table.step_us,
        phases_us=phases,
        straggler=evidence.straggler,
        operators=means.mean_operators(digests, lambda digest: digest.operators),
        kernels=means.mean_operators(digests, lambda digest: digest.kernels),
        notes=[as_unicode(_completed(note, folder)) for note in (*about_the_run(evidence), *notes)],
        accepted=accepted,
        control=folder and as_unicode(folder),
        hot_places=hot_places,
        problems=list(map(as_unicode, collected.problems)),
        ranks=digests,
        history=collected.history,
        modules=means.mean_modules(digests),
        efficiency=means.efficiency_of_a_step(
            digests, table.step_us - verdict.ledger.us("long_gap"), peak_tflops
        ),
        collectives=means.mean_collectives(digests)
        or (totals.by_name(calls.calls, calls.matches) if calls else []),
        about=evidence.about,
        run=run.summary if run else None,
        snapshots=evidence.snapshots,
        traces=files.on_one_step(collected.files, digests, drawn.step if drawn else None, offsets),
        processes=collected.processes,
        not_looked_for=sorted(kinds() - {*registry.kinds(evidence), *sampled}),
        suspects=verdict.suspects,
        ledger=table,
        start_up=evidence.start,
        inspections=evidence.inspections,
        module_values=_module_values(evidence.inspections, findings),
        work=run.work if run else [],
        throughput=throughput(counted_work, run.mean_step_us or table.step_us) if run else None,
        environment=min(evidence.environments.items(), default=(0, {}))[1],
        compiler=next((each.header.compiler for each in evidence.timelines), None),
        roles=role_times.times(evidence.roles) if evidence.roles else [],
        role_lanes=role_times.lanes(evidence.roles, findings) if evidence.roles else None,
        pause=trouble.describe_pause(recorded.statuses) if recorded else None,
        run_chart=summary.chart(run.timeline, run.rows, _stalled_in(evidence, run.summary.rank))
        if run and run.timeline
        else None,
        lanes=drawn,
        waiting=waiting_groups(evidence, findings),
        source_files=files.source_files(
            evidence, [*(f.where[0] for f in findings if f.where), *hot_places]
        ),
    )


def judge_live(evidence: Evidence, control: ControlFolder) -> tuple[list[Finding], list[Finding]]:
    """Gives the findings that stand and those that are accepted, without making a whole report."""
    found = [_with_the_folder(each, str(control.path)) for each in ranking.judge(evidence).findings]
    return acceptance.split(found, acceptance.entries_in(control, []) if found else [])


def _with_the_folder(finding: Finding, folder: str | None) -> Finding:
    """Completes the commands that it advises, which a rule writes as "stepscope capture DIR"."""
    evidence, remedy = _completed(finding.evidence, folder), _completed(finding.remedy, folder)
    return replace(finding, evidence=evidence, remedy=remedy)


def _completed(text: str, folder: str | None) -> str:
    quoted = as_unicode(shlex.quote(folder or "DIR"))
    return re.sub(r"(?<=stepscope )(\w+) DIR\b", lambda found: f"{found[1]} {quoted}", text)


def _stalled_in(evidence: Evidence, rank: int) -> list[Frame]:
    states = (each.ranks.get(rank) for each in evidence.standstills)
    return next((state.frames for state in states if state), [])


def _module_values(inspections: list[Inspection], findings: list[Finding]) -> list[ModuleValues]:
    ranks = [rank for each in findings if each.basis is Basis.VALUES for rank in each.ranks]
    shown = min(inspections, key=lambda each: each.rank not in ranks[:1], default=None)
    return numerics.module_values(shown) if shown else []


def kinds() -> set[str]:
    """Gives every kind that a finding can have."""
    return {*registry.kinds(), *advisers.KINDS}


def at_fault(findings: Sequence[Finding]) -> list[int]:
    """Gives the ranks that hold the others up. What all ranks have is the fault of none."""
    kinds = ("straggler", "pipeline_stage", "slow_link", "device_throttled", "hang")
    blaming = (f for f in findings if f.kind in kinds and f.basis not in _OF_OTHER_ROLES)
    return list(dict.fromkeys(rank for finding in blaming for rank in finding.ranks))


def json_schema() -> dict[str, Any]:
    """Returns the schema of what `stepscope report --json` prints."""
    found = msgspec.json.schema(Report)
    definitions = found["$defs"]
    for kind, names in NOT_PRINTED.items():
        fields = definitions[kind.__name__]
        fields["properties"] = {k: v for k, v in fields["properties"].items() if k not in names}
        fields["required"] = list(fields["properties"])
    used = ["Report"]
    for name in used:
        used += [each for each in dict.fromkeys(_references(definitions[name])) if each not in used]
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "stepscope report --json",
        "$ref": found["$ref"],
        "$defs": {name: definitions[name] for name in sorted(used)},
    }


def _references(part: Any) -> list[str]:
    if isinstance(part, dict):
        own = [part["$ref"].rpartition("/")[2]] if "$ref" in part else []
        return own + _references(list(part.values()))
    return [name for each in part for name in _references(each)] if isinstance(part, list) else []
