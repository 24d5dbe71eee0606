"""Measures what the trace shows at the moments of the stack samples."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from stepscope import classify
from stepscope.analysis.metrics import owners
from stepscope.analysis.model import vocabulary
from stepscope.analysis.model.digest import TraceAtSamples
from stepscope.analysis.model.profile import Profile, Sample, may_be_in_an_operator, total_us
from stepscope.analysis.model.spans import Array, Spans
from stepscope.analysis.model.timeline import Timeline
from stepscope.analysis.model.trace import Kind, Trace
from stepscope.analysis.trace.phases import Phases
from stepscope.classify import Activity, Function, Origin, Place, Stack
from stepscope.store.samples import Frame

# This is as the profiler times an operator, which adds about as much again.
_TINY_NS = 60_000
_LONG_GAP_NS = 1_000_000
_MOST_STEPS = 100


def _moments(trace: Trace, samples: Sequence[Sample]) -> Array:
    """Puts those that were taken while the trace recorded on its clock."""
    return np.array([s.time_ns for s in samples if s.traced], np.int64) - trace.base_ns


def outside_the_model(trace: Trace, profile: Profile | None) -> Array:
    samples = [] if profile is None else profile.doing(Activity.OTHER)
    return _moments(trace, [s for s in samples if not may_be_in_an_operator(s)])


def places_in(trace: Trace, profile: Profile | None, spans: Spans) -> list[Place]:
    """Finds where the training thread was during these spans of the trace."""
    if profile is None:
        return []
    traced = [sample for sample in profile.samples if sample.traced]
    within = spans.holds(_moments(trace, traced))
    found = [sample for sample, is_in in zip(traced, within, strict=True) if is_in]
    largest = owners.innermost_owners(found, profile)[:1]
    return largest[0].where if largest and 2 * largest[0].us > total_us(found) else []


def places_of_calls(
    timeline: Timeline, profile: Profile | None, calls: Spans, weights: Array
) -> list[Place]:
    """Finds the function with most of the weight of these calls, which need not be sorted.

    A call has the stack of a sample within it, or of the two around it if they agree. Between two
    lines of one function, another function may have run.
    """
    if profile is None or (lines := profile.stored.lines) is None or not len(calls):
        return []
    times, loop = np.array(lines.time_ns) - timeline.trace.base_ns, profile.stored.loop
    in_the_loop = set(map(classify.function_of, loop))
    owning = [_owning_calls([lines.frames[n] for n in each], in_the_loop) for each in lines.stacks]
    stacks = [(), *(owning[number] for number in lines.stack), ()]
    firsts, ends = np.searchsorted(times, calls.start), np.searchsorted(times, calls.end, "right")
    by_function: defaultdict[Function, Counter[Stack]] = defaultdict(Counter)
    for first, end, weight in zip(firsts.tolist(), ends.tolist(), weights.tolist(), strict=True):
        stack, later = stacks[first + (first < end)], stacks[first + 1]
        if stack and stack == later:
            by_function[classify.function_of(stack[-1])][stack] += int(weight)
    largest = max(by_function.values(), key=Counter.total, default=Counter[Stack]())
    # Most calls have no sample, so a third of one step's weight must do.
    seen = sum(each.total() for each in by_function.values())
    if 3 * largest.total() <= max(seen, weights.sum() / len(timeline.steps)):
        return []
    return list(dict.fromkeys(map(classify.place, largest.most_common(1)[0][0][::-1])))[:3]


def _owning_calls(stack: Sequence[Frame], loop: set[Function]) -> Stack:
    # A library's line counts for the user's call of it, unless the library runs the loop.
    named = [frame for frame in stack if not classify.is_anonymous(frame)]
    named = [frame for frame in named if classify.origin(frame) is not Origin.RUNTIME]
    own = [i for i, frame in enumerate(named) if classify.origin(frame) is not Origin.LIBRARY]
    if not own or any(classify.function_of(frame) in loop for frame in named[own[-1] + 1 :]):
        return tuple(named)
    return tuple(named[index] for index in own)


def measure_at_samples(
    timeline: Timeline, phases: Phases, profile: Profile, waits: Spans
) -> TraceAtSamples:
    trace, host, in_steps = timeline.trace, timeline.host, timeline.in_steps
    moments = np.array(profile.stored.job.time_ns, np.int64)

    def times_in(spans: Spans) -> list[int]:
        return list(moments[spans.holds(moments - trace.base_ns)].tolist())

    def per_step_us(spans: Spans) -> float:
        return float(np.median(spans.within(timeline.steps))) / 1000

    def idle_share(spans: Spans) -> float:
        return (spans & idle).total / (spans.total or 1)

    busy = timeline.device.spans() | timeline.earlier_work
    idle = in_steps - busy if len(timeline.device) else Spans.of()
    in_operators = host.spans(~trace.of_kind(host, Kind.RANGE) & timeline.on_training_track)
    outside_compute = (
        phases["other"] | _long(in_steps - in_operators - phases["data_loading"])
        if timeline.is_operator.any()
        else _after_backward(timeline, phases)
    )
    calls = host.take(timeline.is_outer_call & timeline.on_training_track)
    is_tiny, forward = calls.end - calls.start < _TINY_NS, phases["forward"]
    nodes = host.take(trace.named(host, vocabulary.AUTOGRAD))
    nan_checks = host.spans(trace.named(host, vocabulary.NAN_CHECK)) & phases["backward"]
    whole = {phase: spans or in_steps for phase, spans in phases.items()}
    return TraceAtSamples(
        device_idle_ns=times_in(idle),
        outside_compute_ns=times_in(outside_compute),
        communicating_ns=times_in(phases["communication"]),
        device_busy_us=_launched_in_a_step_us(timeline) if len(timeline.device) else None,
        outside_compute_us=per_step_us(outside_compute),
        communication_us=per_step_us(phases["communication"]),
        other_us=per_step_us(phases["other"]),
        large_backward_us=per_step_us(nodes.spans(nodes.end - nodes.start > 2 * _TINY_NS)),
        nan_checks_us=per_step_us(nan_checks),
        idle_shares={
            phase: (idle_share(spans), idle_share((spans - in_operators) or spans))
            for phase, spans in whole.items()
        },
        tiny_calls={
            phase: int((is_tiny & spans.holds(calls.start)).sum()) // len(timeline.steps)
            for phase, spans in phases.items()
        },
        forward_is_mostly_tiny=3 * (calls.spans(~is_tiny) & forward).total < forward.total,
        device_wait_ns=times_in(waits),
        device_waits_us=(waits & in_steps).total / len(timeline.steps) / 1000,
        forward_waits_us=per_step_us(waits & host.spans(trace.named(host, vocabulary.MODULE))),
    )


def _launched_in_a_step_us(timeline: Timeline) -> float:
    # A host that runs ahead has short steps, so the work counts for the step that launched it.
    device = timeline.device
    step = timeline.steps.index_of(device.launch_or_start)
    times = [device.spans(step == n).total for n in range(min(len(timeline.steps), _MOST_STEPS))]
    return float(np.median(times)) / 1000


def _long(gaps: Spans) -> Spans:
    # Native code that runs in a long gap between operators is another library's.
    long = gaps.end - gaps.start > _LONG_GAP_NS
    return Spans(gaps.start[long], gaps.end[long])


def _after_backward(timeline: Timeline, phases: Phases) -> Spans:
    # A light window cannot tell what lies between the model's call and backward.
    backward, forward = phases["backward"], phases["forward"]
    if not forward or not backward:
        return Spans.of(backward.end[-1:], timeline.steps.end[-1:][: len(backward)])
    last_forward = forward.end[np.maximum(np.searchsorted(forward.end, backward.start) - 1, 0)]
    return phases["other"] - Spans.of(last_forward, backward.start)
