"""From one source to its digest."""

from contextlib import suppress
from pathlib import Path

import msgspec

from stepscope.analysis.findings import registry
from stepscope.analysis.findings.rule import Measurements
from stepscope.analysis.metrics import (
    cores,
    exchange,
    flame,
    memory,
    modules,
    operators,
    phases,
    sampled_flame,
    unusual_steps,
)
from stepscope.analysis.metrics.arithmetic import Arithmetic
from stepscope.analysis.metrics.device import Device
from stepscope.analysis.metrics.owners import grouped
from stepscope.analysis.metrics.sampled import SampledTrace, outside_the_model
from stepscope.analysis.metrics.source_lines import SourceLines
from stepscope.analysis.model.digest import VERSION, Digest, Sampled, Step, micro
from stepscope.analysis.model.profile import total_us
from stepscope.analysis.model.timeline import Timeline
from stepscope.analysis.model.trace import Trace
from stepscope.analysis.readers.json_stream import Progress
from stepscope.analysis.readers.sources import digest_path, rank_from_name, samples_path
from stepscope.analysis.readers.stack_samples import read_profile
from stepscope.analysis.readers.traces import read
from stepscope.errors import StepscopeError
from stepscope.store.files import read_document, write_atomically


def digests_of(source: Path, on_progress: Progress = lambda share: None) -> list[Digest]:
    """One for each device. A stored one is used if it is of this trace, and has every measure."""
    stored = digest_path(source)
    if stored == source:
        return [_load(source)]
    if stored is not None:
        with suppress(OSError, StepscopeError):
            digest = _load(stored)
            same_trace = (digest.source, digest.source_bytes) == (source.name, _size(source))
            if same_trace and not registry.unmeasured(digest):
                return [digest]
    return [_digest(trace, source) for trace in read(source, on_progress)]


def store_digest(source: Path) -> None:
    """What `"analyse": true` runs, in a child of the rank that took the trace."""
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
    timeline, profile = Timeline(trace), read_profile(samples_path(source), trace.notes)
    host_phases = phases.on_host(timeline, outside_the_model(trace, profile))
    sampled = None if profile is None else SampledTrace(profile, timeline, host_phases)
    true_phases = phases.on_critical_path(timeline, host_phases)
    device = Device(timeline, host_phases) if len(trace.device) else None
    lines, arithmetic = SourceLines(timeline), Arithmetic(timeline)
    windows = timeline.steps
    split = {phase: spans.within(windows) for phase, spans in true_phases.items()}
    on_device = None if device is None else device.within(windows)
    peaks = memory.peak_by_step(timeline)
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
        )
        for i, number in enumerate(timeline.step_numbers)
    ]
    trace.notes += unusual_steps.set_apart(steps, sampled)
    measured = Measurements(timeline, true_phases, device, lines, sampled, arithmetic)
    return Digest(
        version=VERSION,
        rank=rank + trace.rank_offset,
        source=source.name.encode(errors="replace").decode(),
        source_bytes=_size(source),
        has_operators=bool(timeline.is_operator.any()),
        steps=steps,
        device=None if device is None else device.overall(),
        operators=operators.on_host(timeline, lines, arithmetic),
        kernels=operators.on_device(timeline, lines),
        memory=memory.peaks(timeline, host_phases),
        symptoms=registry.measure(measured),
        measured=registry.names(),
        flame=flame.build(timeline),
        notes=trace.notes,
        usual_step_us=usual_s * 1e6 if isinstance(usual_s, float) else None,
        host_events=len(trace.host) + len(trace.frames),
        unfinished_step=timeline.unfinished,
        sampled=None if sampled is None else _summed_up(sampled),
        modules=modules.tree(timeline, arithmetic),
        compute=arithmetic.summed_up(),
        collectives=trace.collectives,
        device_name=None if device is None else trace.device_name,
        device_id=trace.device_id,
        exchange=exchange.of(timeline, host_phases, measured.places_in),
        recorded_ns=(trace.base_ns + int(windows.start[0]), trace.base_ns + int(windows.end[-1])),
    )


def _summed_up(sampled: SampledTrace) -> Sampled:
    profile = sampled.profile
    by_activity = grouped(profile.samples, lambda sample: sample.activity.name.lower())
    return Sampled(
        count=len(profile.samples),
        steps=profile.steps,
        step_us=round(profile.step_us, 1),
        activities_us={name: round(total_us(same), 1) for name, same in by_activity.items()},
        states_us=cores.states_us(profile),
        causes=registry.causes(sampled),
        flame=sampled_flame.build(profile),
    )
