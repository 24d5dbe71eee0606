"""Splits time into data loading, forward, backward, optimizer, communication and the rest."""

from statistics import median

import numpy as np

from stepscope.analysis.metrics import owners
from stepscope.analysis.model import vocabulary
from stepscope.analysis.model.digest import PHASES, Step, Symptom
from stepscope.analysis.model.profile import Profile
from stepscope.analysis.model.spans import Array, Spans
from stepscope.analysis.model.timeline import Timeline
from stepscope.analysis.model.trace import Events, Kind
from stepscope.util.wording import duration_us

Phases = dict[str, Spans]


def on_host(timeline: Timeline, outside_the_model: Array) -> Phases:
    """Tells what the training thread was doing. No moment is in two phases.

    Takes the moments at which a stack sample found it in other code than the model.
    """
    trace, host, ours = timeline.trace, timeline.host, timeline.on_training_track
    data = host.spans(trace.named(host, vocabulary.DATA, Kind.RANGE) & ours)
    optimizer = timeline.ranges(vocabulary.OPTIMIZER)
    backward = timeline.ranges(vocabulary.BACKWARD)
    backward |= host.spans(timeline.is_autograd)
    forward = timeline.ranges(vocabulary.FORWARD)
    forward |= trace.frames.spans(trace.named(trace.frames, vocabulary.MODULE))

    calls = host.spans(timeline.is_outer_call & ours) - data - backward - forward
    # An optimizer that is given a closure runs the whole pass inside its own range.
    closures = _last_before(optimizer, backward)
    optimizer -= closures
    calls -= optimizer
    if len(trace.derivatives):
        calls &= _of_the_model(timeline)
    beside = beside_the_modules(timeline) - forward
    forward |= (calls - beside) & _leads_to_backward(timeline, data, backward)
    borders = timeline.step_starts | data | optimizer
    backward = bridged(backward, borders | (forward - backward))
    between_operators = bridged(forward, borders | backward | beside) - forward
    sampled = Spans.of(outside_the_model, outside_the_model + 1).within(between_operators) > 0
    forward |= Spans(between_operators.start[~sampled], between_operators.end[~sampled])

    collectives = host.spans(trace.named(host, vocabulary.COLLECTIVE))
    if collectives:
        collectives -= host.spans(trace.named(host, vocabulary.ARITHMETIC, Kind.OPERATOR) & ours)
        collectives -= timeline.ranges(vocabulary.FORWARD) if _is_light(timeline) else Spans.of()
    return _first_claim_wins(
        [
            ("data_loading", data),
            ("communication", collectives),
            ("optimizer", optimizer),
            ("backward", backward),
            ("forward", forward),
        ],
        timeline.in_steps,
    )


def on_critical_path(timeline: Timeline, host: Phases) -> Phases:
    """Divides the step by the critical path.

    A busy device counts for the phase that launched its work, and an idle one for the host's.

    So data loading that hides behind the device's work costs nothing, as is true.
    """
    device = timeline.device
    if not len(device):
        return host
    works = timeline.trace.of_kind(device, Kind.COMPUTE, Kind.AI_CPU)
    copies = timeline.trace.of_kind(device, Kind.MEMORY)
    launched_in = {phase: spans.holds(device.launch) for phase, spans in host.items()}
    claims = [(phase, device.spans(works & mine)) for phase, mine in launched_in.items()]
    claims += [("other", device.spans(works) | timeline.earlier_work)]
    claims += [("communication", device.spans(~works & ~copies))]
    claims += [(phase, device.spans(copies & mine)) for phase, mine in launched_in.items()]
    return _first_claim_wins([*claims, *host.items()], timeline.in_true_steps)


def _first_claim_wins(claims: list[tuple[str, Spans]], free: Spans) -> Phases:
    phases = dict.fromkeys(PHASES, Spans.of())
    for phase, spans in claims:
        phases[phase] |= spans & free
        free -= spans
    phases["other"] |= free
    return phases


def _of_the_model(timeline: Timeline) -> Spans:
    """Finds layers and calls that have a backward, and not those that make a batch or a metric."""
    trace, host = timeline.trace, timeline.host
    calls = host.take(timeline.is_outer_call & timeline.on_training_track)
    return calls.spans(has_a_backward(timeline, calls) | trace.named(calls, vocabulary.LAYER))


def beside_the_modules(timeline: Timeline) -> Spans:
    """Finds the calls that lie in no module and have no gradient, as those of a metric."""
    trace, host = timeline.trace, timeline.host
    modules = host.spans(trace.named(host, vocabulary.MODULE))
    modules |= trace.frames.spans(trace.named(trace.frames, vocabulary.MODULE))
    if not modules or not len(trace.derivatives):
        return Spans.of()
    calls = host.take(timeline.is_outer_call & timeline.on_training_track)
    return calls.spans(~has_a_backward(timeline, calls)) - modules


def has_a_backward(timeline: Timeline, calls: Events) -> Array:
    starts = np.sort(timeline.trace.derivatives.forward)
    return np.searchsorted(starts, calls.start) < np.searchsorted(starts, calls.end, "right")


def _is_light(timeline: Timeline) -> bool:
    return not timeline.is_operator.any()


def _last_before(windows: Spans, inner: Spans) -> Spans:
    """Cuts each window off at the end of the last `inner` span that it holds."""
    return Spans.of(windows.start, _last_end_in(windows, inner))


def _last_end_in(windows: Spans, inner: Spans) -> Array:
    # A window that has none gets its own start.
    if not inner:
        return windows.start
    last = np.searchsorted(inner.end, windows.end, "right") - 1
    return np.where(
        (last >= 0) & (inner.start[last] >= windows.start), inner.end[last], windows.start
    )


def _leads_to_backward(timeline: Timeline, data: Spans, backward: Spans) -> Spans:
    """Finds where an operator in no phase counts as forward: between the batch and backward."""
    steps = timeline.steps
    if not backward:
        return timeline.in_steps
    begin = steps.start
    if data:
        first_backward = np.append(backward.start, [0])[np.searchsorted(backward.start, begin)]
        first_batch = np.append(data.end, [0])[np.searchsorted(data.start, begin)]
        begin = np.where((first_batch > 0) & (first_batch < first_backward), first_batch, begin)
    return Spans.of(begin, _last_end_in(steps, backward))


def bridged(spans: Spans, others: Spans) -> Spans:
    """Adds the gaps in which nothing else happens, since Python runs there between operators."""
    gaps = Spans(spans.end[:-1], spans.start[1:])
    quiet = others.within(gaps) == 0
    return spans | Spans(gaps.start[quiet], gaps.end[quiet])


_TIMES_AS_LONG = 2
_FEWEST_OTHERS = 2
# A longer batch, or a wait for data, is part of training.
_TRAINING = ("data_loading", "backward", "optimizer")


def set_unusual_steps_apart(
    steps: list[Step], profile: Profile | None, gap: Symptom | None
) -> list[str]:
    """Finds the steps that did more than train, such as an evaluation or a checkpoint.

    Marks the unusual steps, and returns a note on the longest.
    """
    others = sorted(steps, key=lambda step: step.duration_us)[: len(steps) // 2 + 1]
    if len(steps) <= _FEWEST_OTHERS:
        return []
    usual_us = median(step.duration_us for step in others)
    usual_training_us = median(map(_training_us, others))
    for step in steps:
        more_us = step.duration_us - usual_us
        trained_more = _training_us(step) - usual_training_us > more_us / 5
        step.set_apart = (
            step.duration_us > _TIMES_AS_LONG * others[-1].duration_us and not trained_more
        )
    if not (apart := [step for step in steps if step.set_apart]):
        return []
    longest = max(apart, key=lambda step: step.duration_us)
    more = f", and {len(apart) - 1} more like it" if len(apart) > 1 else ""
    in_the_gap = [f", with the host in {call}" for call in gap.culprits[:1]] if gap else []
    where = _mostly_in(longest, profile) or "".join(in_the_gap)
    return [
        f"Step {longest.step} took {duration_us(longest.duration_us)}{where}"
        f", against {duration_us(usual_us)} for the others. The step time leaves it out{more}."
    ]


def _training_us(step: Step) -> float:
    return sum(step.phases_us.get(phase, 0) for phase in _TRAINING)


def _mostly_in(step: Step, profile: Profile | None) -> str:
    if profile is None:
        return ""
    samples = [s for s in profile.samples if s.traced and s.step == step.step]
    found = owners.outer_owners(samples, profile)
    large = found and found[0].where and 2 * len(found[0].samples) > len(samples)
    return f", mostly in {found[0].name}" if large else ""
