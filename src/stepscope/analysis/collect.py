"""Reads whatever a path holds, and makes evidence of it."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from stepscope.analysis import digests, processes
from stepscope.analysis.evidence import Evidence
from stepscope.analysis.files import TraceFile, trace_files
from stepscope.analysis.ledger import marks, start_up
from stepscope.analysis.ledger.accounts import Accounts
from stepscope.analysis.ledger.start_up import Start
from stepscope.analysis.metrics import timed_profile
from stepscope.analysis.metrics.timed_profile import TimedProfile
from stepscope.analysis.model.digest import Digest
from stepscope.analysis.model.profile import Profile
from stepscope.analysis.processes import SampledProcess
from stepscope.analysis.ranks import matching
from stepscope.analysis.ranks.matching import Collectives
from stepscope.analysis.read import (
    cann_logs,
    numerics,
    run_record,
    sources,
    stack_samples,
    torch_dumps,
    trouble,
)
from stepscope.analysis.read.run_record import RunRecord
from stepscope.analysis.read.step_log import History
from stepscope.analysis.run import summary
from stepscope.analysis.run.summary import MeasuredRun
from stepscope.errors import StepscopeError, describe
from stepscope.store import bundle, cann_log
from stepscope.store.control import ControlFolder
from stepscope.util.wording import named_ranks

_MOST_SAMPLED_RANKS = 64


@dataclass
class Collected:
    """Holds the evidence, and what a report shows beside it that no rule reads."""

    evidence: Evidence
    traces: list[Digest]
    notes: list[str]
    problems: list[str]
    files: list[TraceFile] = field(default_factory=list)
    calls: Collectives | None = None
    history: History | None = None
    processes: list[SampledProcess] = field(default_factory=list)
    control: ControlFolder | None = None


def collect(
    found: sources.Sources,
    record: RunRecord | None,
    workers: int,
    on_progress: Callable[[float, str], None],
) -> Collected:
    """Reads what was found, and makes evidence of it.

    With a `record` the evidence is about that run. A capture finds the record of its own.
    """
    dumps = torch_dumps.Dumps() if record or found.glimpse else torch_dumps.read(found.folder)
    paths, problems = [path for path in found.sources if path not in dumps.paths], dumps.problems
    paths = [path for path in paths if not cann_log.FILE_NAME.match(path.name)]
    by_source = digests.read_all(paths, found.folder, workers, on_progress, problems)
    traces, notes = sources.newest_of_each_job(by_source)
    traces.sort(key=lambda digest: digest.rank)
    beside = [sources.samples_path(source) for source in by_source if not record]
    timed = stack_samples.read_by_the_clock([*found.samples, *beside], problems)
    inspections = numerics.read_inspections(found.inspections, problems)
    has_more = any((traces, timed, record, dumps.snapshots, found.glimpse, inspections))
    logs = [] if has_more else cann_logs.in_folder(found.folder, notes, problems)
    has_any = any((traces, timed, dumps.standstill, dumps.snapshots, logs, notes, found.glimpse))
    if not (has_any or inspections) and (problems or not record):
        raise StepscopeError(
            " ".join(problems[:5])
            or f"{found.folder} holds no Kineto trace, Ascend result or step log, and no "
            "flight-recorder dump, memory snapshot or log of CANN's."
        )
    about = "run" if record or found.glimpse else "samples" if timed else "traces"
    about = "values" if inspections and about == "traces" and not traces else about
    record = record or (None if timed else run_record.of_a_capture(found.folder))
    notes = [*found.notes, *notes, *_about_devices(traces)]
    calls = matching.merge(traces, notes)

    endings, hang = None, timed_profile.find_stalled_ranks(timed) if timed else None
    if record and about == "run":
        endings, hang = trouble.read(record.control, record.statuses)
        logs = cann_logs.of_a_run(record.control, record.statuses)
    samples = [*timed.values(), *_of_windows(traces, notes)]
    lines = {
        line: each for profile in samples for line, each in marks.by_the_trace(profile).items()
    }
    has_peers = max(len(samples), len(traces), len(record.timelines) if record else 0) > 1
    role_waits = record.roles.stacks_of_the_wait if record and record.roles else frozenset()
    mark = partial(marks.apply, lines=lines, role_waits=role_waits, has_peers=has_peers)
    for profile in samples:
        mark(profile)
    run = None
    if record and about != "values":
        run = summary.measure(record, traces, mark, has_hung=hang is not None)
    if run and traces and about != "run":
        run.capture_step = traces[0].steps[0].step
    accounts = Accounts(samples, record.inference_loops if record else ()) if samples else None
    captures = list(map(Path, run.summary.captures if run else ()))
    if record and (bundled := bundle.root_of(record.control.path)):
        captures = [bundled / bundle.CAPTURES / each.name for each in captures]
    if about == "run" and record:
        saved = (Path(o.trace).parent for s in record.statuses for o in s.outcomes if o.trace)
        inspections = numerics.most_telling(sorted({*captures, *saved}), problems)
    if about != "run":
        captures.append(found.folder)
    values = [status for status in record.statuses if status.values] if record else []
    control = record.control if record else run_record.control_of_a_capture(found.folder)
    if about == "values":
        record = None
    memory = list(run_record.memory_of(record)) if record else []
    ranks = sorted({each.rank for each in traces} | {each.rank for each in memory} | {*timed})
    ranks = ranks or [each.rank for each in inspections]
    world_size = max((status.world_size for status in record.statuses), default=1) if record else 1
    evidence = Evidence(
        about=about,
        # A trace by the clock has idle time in its one step, which would mislead its rules.
        traces=[] if timed else traces,
        collectives=calls if calls and calls.can_be_replayed and not timed else None,
        accounts=accounts,
        steps=run_record.watched_steps(record) if record else None,
        run=run,
        endings=endings,
        standstills=list(filter(None, [hang, dumps.standstill])),
        memory=memory,
        holders={rank: held for rank in ranks if (held := trouble.holders_in(captures, rank))},
        snapshots=dumps.snapshots,
        cann_logs=logs,
        roles=record.roles if record else None,
        start=_start(found, record, run) if about == "run" else None,
        values=values if about in ("run", "values") else [],
        inspections=inspections,
        has_several_ranks=len(ranks) > 1 or len(traces) > 1 or (about == "run" and world_size > 1),
        environments=_environments(record, samples, traces),
    )
    hangs = hang is not None
    return Collected(
        evidence=evidence,
        traces=traces,
        notes=_about_processes(timed, hangs=hangs) if timed else notes,
        problems=problems,
        files=trace_files(by_source, traces),
        calls=calls,
        control=control,
        history=record.history if record else None,
        processes=[
            processes.summed_up(p, accounts, hangs=hangs) for p in timed.values() if accounts
        ],
    )


def _start(
    found: sources.Sources, record: RunRecord | None, run: MeasuredRun | None
) -> Start | None:
    """Picks the start-up of the rank that waits least for the others."""
    if run is not None:
        starts = [start_up.of_a_run(timeline.profile) for timeline in run.timelines]
    else:
        stored = trouble.start_ups(record.control, record.statuses) if record else []
        starts = list(map(start_up.so_far, [found.glimpse] if found.glimpse else stored))
    return min(starts, key=lambda start: round(start.waits_for_ranks_s), default=None)


def _environments(
    record: RunRecord | None, samples: Sequence[Profile], traces: list[Digest]
) -> dict[int, dict[str, str]]:
    # A window has what the job knew then, and the run log adds what the monitor knows.
    found = dict(record.environments) if record else {}
    for each in samples:
        if own := each.settings.environment:
            found[each.rank] = found.get(each.rank, {}) | own
    return found or {digest.rank: digest.ascend.variables for digest in traces if digest.ascend}


def _of_windows(traces: list[Digest], notes: list[str]) -> Iterator[Profile]:
    """Unpacks the profiles of the ranks' windows.

    Of very many ranks, those that wait least for the others are the ones to look at.
    """
    sampled = [(d, d.sampled) for d in traces if d.sampled and d.sampled.stacks]
    if len(sampled) > _MOST_SAMPLED_RANKS:
        notes.append(
            f"Of {len(sampled)} ranks, the stack samples of the {_MOST_SAMPLED_RANKS} that wait "
            "least for the others are judged."
        )
        sampled.sort(key=lambda pair: pair[0].mean_us("communication"))
    for digest, samples in sampled[:_MOST_SAMPLED_RANKS]:
        try:
            profile = stack_samples.unpacked(samples.stacks, digest.rank)
            profile.trace = samples.trace
            if profile.samples:
                yield profile
        except StepscopeError as error:
            notes.append(f"The digest of rank {digest.rank} is used in part: {describe(error)}.")


def _about_devices(traces: list[Digest]) -> list[str]:
    counts = Counter(digest.source for digest in traces if digest.device_id is not None)
    mixed = len({(digest.rank, digest.device_id) for digest in traces}) < len(traces)
    return [
        f"{source} holds {count} devices. Each has figures of its own, and the step is their mean."
        for source, count in counts.items()
        if count > 1
    ] + (["Several traces have the same rank, so ranks are not compared."] if mixed else [])


def _about_processes(profiles: Mapping[int, TimedProfile], *, hangs: bool) -> list[str]:
    ranks_by_note = defaultdict(list)
    for rank, profile in profiles.items():
        for note in [*(() if hangs else processes.caveats(profile)), *profile.stored.notes]:
            ranks_by_note[note].append(rank)
    return [
        note if len(ranks) == len(profiles) else f"{named_ranks(ranks).capitalize()}: {note}"
        for note, ranks in ranks_by_note.items()
    ]
