"""Measures, in one rank's trace, the time that each kind of finding is about."""

from collections import Counter

import numpy as np

from stepscope.analysis import vocabulary
from stepscope.analysis.device import Device
from stepscope.analysis.digest import Symptom, micro
from stepscope.analysis.nesting import NOBODY
from stepscope.analysis.phases import Phases
from stepscope.analysis.source_lines import SourceLines
from stepscope.analysis.spans import Array, Spans
from stepscope.analysis.timeline import Timeline
from stepscope.analysis.trace import Events, Kind

_MOST_CULPRITS = 3


def measure(
    timeline: Timeline, phases: Phases, device: Device | None, lines: SourceLines
) -> dict[str, Symptom]:
    trace, host, kernels = timeline.trace, timeline.host, timeline.device

    def of_events(events: Events, chosen: Array, lost: Spans | None = None) -> Symptom:
        ours = events.take(chosen & timeline.in_steps.holds(events.start))
        time = np.bincount(ours.name, ours.end - ours.start)
        names = [trace.text(n) for n in np.argsort(-time)[:_MOST_CULPRITS] if time[n]]
        return Symptom(
            micro(timeline.lost(ours.spans() if lost is None else lost)), len(ours), names
        )

    def of_spans(spans: Spans) -> Symptom:
        return Symptom(micro(timeline.lost(spans)), len(spans & timeline.in_steps), [])

    waits = phases["communication"]
    found = {
        "data_loading": of_events(host, trace.named(host, vocabulary.DATA), phases["data_loading"]),
        "exposed_communication": of_events(host, trace.named(host, vocabulary.COLLECTIVE), waits),
        "garbage_collection": of_spans(trace.collections),
        "recompilation": of_spans(host.spans(trace.named(host, vocabulary.COMPILATION))),
        "unfused_optimizer": _unfused_optimizer(timeline, phases),
    }
    if device is not None:
        found |= {
            "exposed_communication": of_events(
                kernels, trace.of_kind(kernels, Kind.COMMUNICATION), waits
            ),
            "host_sync": _syncs(timeline, device, lines),
            "launch_bound": of_spans(device.idle_causes.get("host_busy", Spans.of())),
            "ai_cpu": of_events(kernels, trace.of_kind(kernels, Kind.AI_CPU)),
            "format_conversion": of_events(
                kernels, trace.named(kernels, vocabulary.FORMAT_CONVERSION)
            ),
        }
    return {kind: symptom for kind, symptom in found.items() if symptom.lost_us > 0}


def _unfused_optimizer(timeline: Timeline, phases: Phases) -> Symptom:
    trace, host = timeline.trace, timeline.host
    updates = trace.named(host, vocabulary.OPTIMIZER_STEP)
    calls = host.take(timeline.is_outer_call & timeline.on_training_track)
    calls = calls.take((host.spans(updates) & phases["optimizer"]).holds(calls.start))
    if not len(calls) or trace.named(calls, vocabulary.FUSED).any():
        return Symptom(0, 0, [])
    names = [trace.text(name).partition("#")[2].partition(".")[0] for name in host.name[updates]]
    return Symptom(micro(phases["optimizer"].total), len(calls), sorted(set(names)))


def _syncs(timeline: Timeline, device: Device, lines: SourceLines) -> Symptom:
    trace, host = timeline.trace, timeline.host
    rows = np.flatnonzero(device.is_sync & timeline.in_steps.holds(host.start))
    calls = np.where(timeline.outer_call[rows] == NOBODY, rows, timeline.outer_call[rows])
    culprits = Counter(zip(host.name[calls].tolist(), lines.of(calls).tolist(), strict=True))
    return Symptom(
        micro(timeline.lost(device.idle_causes.get("host_sync", Spans.of()))),
        len(rows),
        [
            trace.text(call) + ("" if frame == NOBODY else f" in {trace.text(frame)}")
            for (call, frame), _ in culprits.most_common(_MOST_CULPRITS)
        ],
    )
