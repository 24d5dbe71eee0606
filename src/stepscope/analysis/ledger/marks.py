"""What other evidence tells of a sample's activity, where its stack does not."""

from collections.abc import Collection, Iterator, Sequence

from stepscope import classify
from stepscope.analysis.metrics.owners import grouped
from stepscope.analysis.model.digest import TraceAtSamples
from stepscope.analysis.model.profile import (
    Profile,
    Sample,
    innermost_line,
    may_be_in_an_operator,
    may_wait_for_the_device,
    total_us,
)
from stepscope.classify import Activity, Stack
from stepscope.store.samples import Frame, ThreadState

# What the whole trace says of a phase counts as much as this many samples of one place in it.
_PRIOR_SAMPLES = 2
Lines = dict[Frame | None, Activity]


def by_the_trace(profile: Profile) -> Lines:
    """Gives the lines outside any module that are the model's after all, or that only wait."""
    if (trace := profile.trace) is None:
        return {}
    found = _device_waits if profile.traced_the_device else _losses
    return dict([*found(profile, trace), *_waits_for_ranks(profile, trace)])


def apply(
    profile: Profile, lines: Lines, role_waits: Collection[Stack], *, has_peers: bool
) -> None:
    """Corrects the samples' activities from other evidence.

    What one window has shown of a line holds for the samples of the whole run too.
    """
    for_roles = {stack[-1] for stack in map(classify.without_ours, role_waits) if stack}
    role_lines = {_own_line(stack) for stack in role_waits}
    # A line that calls the model also reduces its output, and frees its tensors.
    calling = {frame for s in profile.doing(*classify.COMPUTE) for frame in _caller(s.stack)}
    may_wait = dict(_possible_waits(profile)) if profile.on_a_device else {}
    is_crowded = profile.has_too_many_threads and not has_peers and not profile.on_a_device
    for sample in profile.samples:
        line, is_blocked = innermost_line(sample), sample.state is ThreadState.BLOCKED
        marked = lines.get(line)
        # The few traced steps tell nothing of what only a long step does.
        if marked is None and (sample.is_long or not profile.traced_the_device):
            marked = may_wait.get(line)
        if sample.stack and sample.stack[-1] in for_roles and line in role_lines:
            sample.activity = Activity.WAITING_FOR_ROLES
        elif marked is Activity.COMMUNICATION and is_blocked:
            sample.activity = marked
        elif sample.activity in classify.COMPUTE:
            has_to_wait = has_peers and is_blocked and not profile.on_a_device
            if has_to_wait and classify.may_wait_for_ranks(sample.stack):
                sample.activity = Activity.COMMUNICATION
            elif is_crowded and is_blocked and classify.package(sample.stack[-1]) == "torch":
                # It sleeps until the last of its helpers has had a core.
                sample.activity = Activity.WAITING_FOR_A_CORE
        elif sample.activity is Activity.OTHER:
            if marked is Activity.WAITING_FOR_THE_DEVICE and sample.state is not ThreadState.PYTHON:
                sample.activity = marked
            elif sample.stack and (marked is Activity.MODEL or sample.stack[-1] in calling):
                sample.activity = Activity.MODEL


def share_at(samples: Sequence[Sample], times_ns: list[int], prior: float) -> float:
    """Estimates how often these samples fall on such moments of the trace."""
    traced = [sample.time_ns for sample in samples if sample.traced]
    hits = sum(map(set(times_ns).__contains__, traced))
    return (hits + _PRIOR_SAMPLES * prior) / (len(traced) + _PRIOR_SAMPLES)


def _own_line(stack: Stack) -> Frame | None:
    return innermost_line(Sample(stack, ThreadState.UNKNOWN, Activity.OTHER, 0, 0, 0))


def _caller(stack: Stack) -> Stack:
    return classify.outside_the_model(stack)[-1:]


def _losses(profile: Profile, trace: TraceAtSamples) -> Iterator[tuple[Frame | None, Activity]]:
    # Only the trace tells a loss, or a model of plain functions, from a metric.
    others = [sample for sample in profile.doing(Activity.OTHER) if not sample.is_long]
    if not (native_us := total_us(filter(may_be_in_an_operator, others))):
        return
    unexplained_us = trace.outside_compute_us * profile.steps - (total_us(others) - native_us)
    prior = min(max(unexplained_us, 0) / native_us, 1)
    for line, samples in grouped(others, innermost_line).items():
        native = list(filter(may_be_in_an_operator, samples))
        is_native = 5 * total_us(native) > total_us(samples)
        if is_native and share_at(native, trace.outside_compute_ns, prior) < 0.5:
            yield line, Activity.MODEL


def _possible_waits(profile: Profile) -> Iterator[tuple[Frame | None, Activity]]:
    # With no trace, a line that is in torch's operators may only wait for the device.
    for line, samples in grouped(profile.doing(Activity.OTHER), innermost_line).items():
        known = [sample for sample in samples if sample.state is not ThreadState.UNKNOWN] or samples
        if 5 * total_us(filter(may_be_in_an_operator, known)) >= total_us(known):
            yield line, Activity.WAITING_FOR_THE_DEVICE


def _device_waits(
    profile: Profile, trace: TraceAtSamples
) -> Iterator[tuple[Frame | None, Activity]]:
    # Such a wait would otherwise count for the function that it lies in.
    others = [s for s in profile.doing(Activity.OTHER) if s.state is not ThreadState.PYTHON]
    native_us = total_us(filter(may_be_in_an_operator, others)) / (profile.steps or 1)
    syncs = {profile.stored.job.frames[number] for number in profile.stored.syncs}
    for line, samples in grouped(others, innermost_line).items():
        prior = min(trace.device_waits_us / native_us, 1) if may_wait_for_the_device(samples) else 0
        if line in syncs and not any(sample.traced for sample in samples):
            prior = 1
        if share_at(samples, trace.device_wait_ns, prior) > 0.5:
            yield line, Activity.WAITING_FOR_THE_DEVICE


def _waits_for_ranks(
    profile: Profile, trace: TraceAtSamples
) -> Iterator[tuple[Frame | None, Activity]]:
    """Finds calls such as `work.wait()`, which have no Python frame of their own."""
    blocked = [
        sample
        for sample in profile.doing(Activity.OTHER, Activity.MODEL)
        if sample.state is ThreadState.BLOCKED and not sample.is_long
    ]
    for line, samples in grouped(blocked, innermost_line).items():
        fits = trace.other_us < total_us(samples) / profile.steps / 2 <= trace.communication_us
        if share_at(samples, trace.communicating_ns, fits) > 0.5:
            yield line, Activity.COMMUNICATION
