"""From traces to their digests."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec

from stepscope.analysis.ledger import marks
from stepscope.analysis.metrics import flame, workers
from stepscope.analysis.metrics.owners import grouped
from stepscope.analysis.model.digest import VERSION, Digest, Sampled, Step, micro
from stepscope.analysis.model.profile import Profile, total_us
from stepscope.analysis.model.spans import Spans
from stepscope.analysis.model.timeline import Timeline
from stepscope.analysis.model.trace import Trace
from stepscope.analysis.read import stack_samples
from stepscope.analysis.read.json_stream import NotATrace, Progress
from stepscope.analysis.read.sources import ASCEND_OUTPUT, digest_path, rank_from_name, samples_path
from stepscope.analysis.read.traces import read
from stepscope.analysis.rules import registry
from stepscope.analysis.rules.host import measure_long_gap
from stepscope.analysis.rules.rule import Measurements
from stepscope.analysis.trace import exchange, modules, operators, phases
from stepscope.analysis.trace.at_samples import measure_at_samples, outside_the_model
from stepscope.analysis.trace.device import (
    Device,
    ascend_collectives,
    ascend_compute,
    ascend_summary,
    with_counters,
)
from stepscope.analysis.trace.operators import Arithmetic, SourceLines
from stepscope.errors import StepscopeError, describe
from stepscope.store.files import read_document, write_atomically
from stepscope.util.process_pool import map_in_pool
from stepscope.util.stderr import as_unicode

_WORTH_A_POOL = 20 << 20


def digests_of(
    source: Path, on_progress: Progress = lambda share: None, processes: int = 1
) -> list[Digest]:
    """Gives one for each device. A stored digest is used if it is of this trace, and complete."""
    stored = digest_path(source)
    if stored == source:
        return [_load(source)]
    if stored is not None:
        with suppress(OSError, StepscopeError):
            digest = _load(stored)
            same_trace = (digest.source, digest.source_bytes) == (source.name, _size(source))
            if same_trace and not registry.unmeasured(digest):
                return [digest]
    return [_digest(trace, source) for trace in read(source, on_progress, processes)]


def store_digest(source: Path) -> None:
    """Runs for `"analyse": true`, in a child of the rank that took the trace."""
    if (path := digest_path(source)) is not None and len(digests := digests_of(source)) == 1:
        write_atomically(path, msgspec.json.encode(digests[0]))


def _load(path: Path) -> Digest:
    digest = read_document(path, VERSION, Digest)
    if not digest.steps:
        raise StepscopeError("it is a digest with no steps")
    return digest


def _size(source: Path) -> int:
    return 0 if source.is_dir() else source.stat().st_size


def _digest(trace: Trace, source: Path) -> Digest:
    timeline = Timeline(trace)
    profile = stack_samples.read_window(samples_path(source), trace.notes)
    host_phases = phases.on_host(timeline, outside_the_model(trace, profile))
    true_phases = phases.on_critical_path(timeline, host_phases)
    device = Device(timeline, host_phases) if len(trace.device) else None
    waits = Spans.of() if device is None else device.waits
    sampled = None if profile is None else _summed_up(profile, timeline, host_phases, waits)
    lines, arithmetic = SourceLines(timeline), Arithmetic(timeline)
    windows, on_host = timeline.true_steps, timeline.steps
    host_split = {phase: spans.within(on_host) for phase, spans in host_phases.items()}
    split = {phase: spans.within(windows) for phase, spans in true_phases.items()}
    on_device = None if device is None else device.within(windows)
    busy = timeline.device.spans() | timeline.earlier_work
    idle = {p: (spans - busy).within(windows) for p, spans in true_phases.items()} if device else {}
    peaks = operators.peak_by_step(timeline)
    distributed, usual_s = trace.header.get("distributedInfo"), trace.ours.get("usual_step_s")
    rank = distributed.get("rank") if isinstance(distributed, dict) else None
    rank = rank if isinstance(rank, int) and 0 <= rank < 2**31 else rank_from_name(source)
    steps = [
        Step(
            step=number,
            duration_us=micro(windows.end[i] - windows.start[i]),
            phases_us={phase: micro(times[i]) for phase, times in split.items()},
            device=None if on_device is None else on_device[i],
            peak_memory_bytes=peaks[i],
            host_phases_us={p: micro(t[i]) for p, t in host_split.items()} if device else {},
            idle_phases_us={phase: micro(times[i]) for phase, times in idle.items()},
        )
        for i, number in enumerate(timeline.step_numbers)
    ]
    measured = Measurements(timeline, true_phases, host_phases, device, lines, profile, arithmetic)
    trace.notes += phases.set_unusual_steps_apart(steps, profile, gap := measure_long_gap(measured))
    if timeline.earlier_work & timeline.in_true_steps:
        trace.notes.append(
            "At first the device still ran work from before the recording, which the trace lacks. "
            "That time counts as busy, and for no phase."
        )
    return Digest(
        version=VERSION,
        rank=rank + trace.rank_offset,
        source=as_unicode(source.name),
        source_bytes=_size(source),
        has_operators=bool(timeline.is_operator.any()),
        steps=steps,
        device=None if device is None else device.overall(),
        operators=operators.on_host(timeline, lines, arithmetic),
        kernels=with_counters(trace, operators.on_device(timeline, lines)),
        memory=operators.peaks(timeline, host_phases),
        symptoms=registry.measure(measured),
        measured=registry.measures(on_ascend=trace.is_ascend),
        flame=flame.from_timeline(timeline),
        notes=trace.notes,
        usual_step_us=usual_s * 1e6 if isinstance(usual_s, float) else None,
        host_events=len(trace.host) + len(trace.frames),
        unfinished_step=timeline.unfinished,
        sampled=sampled,
        recomputed_us=micro(modules.recomputed_ns(timeline)),
        modules=modules.tree(timeline, arithmetic),
        compute=ascend_compute(timeline) or arithmetic.summed_up(),
        collectives=ascend_collectives(trace),
        ascend=ascend_summary(timeline, device),
        device_name=None if device is None else trace.device_name,
        device_id=trace.device_id,
        exchange=exchange.of(timeline, host_phases, measured.places_in),
        long_gap=gap,
        recorded_ns=(trace.base_ns + int(on_host.start[0]), trace.base_ns + int(on_host.end[-1])),
    )


def _summed_up(profile: Profile, timeline: Timeline, host: phases.Phases, waits: Spans) -> Sampled:
    at_samples = profile.trace = measure_at_samples(timeline, host, profile, waits)
    marks.apply(profile, marks.by_the_trace(profile), (), has_peers=False)
    by_activity = grouped(profile.samples, lambda sample: sample.activity.name.lower())
    return Sampled(
        count=len(profile.samples),
        steps=int(profile.steps),
        step_us=round(profile.us / profile.steps, 1),
        activities_us={
            name: round(total_us(same) / profile.steps, 1) for name, same in by_activity.items()
        },
        states_us=workers.states_us(profile),
        stacks=stack_samples.packed(profile),
        trace=at_samples,
        flame=flame.from_samples(profile),
    )


def read_all(
    paths: list[Path],
    named: Path,
    processes: int,
    on_progress: Callable[[float, str], None],
    problems: list[str],
) -> dict[Path, list[Digest]]:
    """Digests each trace.

    JSON that is no trace is passed over, unless the user has `named` it or it is called one.
    """
    found = {}
    for source, outcome in zip(paths, _digest_all(paths, processes, on_progress), strict=True):
        if isinstance(outcome, list):
            found[source] = outcome
        elif not isinstance(outcome, NotATrace) or source == named or "trace" in source.name:
            said = describe(outcome).removesuffix(".")
            problems.append(f"{said}." if said.startswith(f"{source} ") else f"{source}: {said}.")
    return found


def _digest_all(
    paths: list[Path], processes: int, on_progress: Callable[[float, str], None]
) -> Iterator[list[Digest] | Exception]:
    def tell(index: int, share: float) -> None:
        on_progress((index + share) / len(paths), paths[index].name)

    unread = [p for p in paths if not ((stored := digest_path(p)) and stored.exists())]
    if min(processes, len(unread)) < 2 or sum(map(_weight, unread)) < _WORTH_A_POOL:
        yield from (_try(path, partial(tell, index), processes) for index, path in enumerate(paths))
        return
    killed = StepscopeError("the process that read it was killed, perhaps for memory")
    for index, outcome in enumerate(map_in_pool(_try, paths, min(processes, len(unread)))):
        tell(index, 1)
        yield outcome or killed


def _weight(path: Path) -> int:
    if not path.is_file():
        return sum(map(_weight, filter(Path.is_file, path.glob(f"{ASCEND_OUTPUT}/*"))))
    return path.stat().st_size * (15 if path.suffix == ".gz" else 1)


def _try(
    source: Path, on_progress: Progress = lambda share: None, processes: int = 1
) -> list[Digest] | Exception:
    try:
        return digests_of(source, on_progress, processes)
    except (OSError, StepscopeError) as error:
        return error
    except MemoryError:
        return StepscopeError("there is too little memory to read it. Try --jobs 1, or fewer steps")


def main(trace: str) -> None:
    """Stores a trace's digest, as the program that a job starts for `"analyse": true`."""
    store_digest(Path(trace))
