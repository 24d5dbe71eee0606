"""The samples beside the trace: what of their time a step would really gain."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from stepscope.analysis.metrics import owners
from stepscope.analysis.metrics.owners import Owner
from stepscope.analysis.metrics.phases import Phases
from stepscope.analysis.model import code
from stepscope.analysis.model.code import Activity, Origin
from stepscope.analysis.model.digest import Place
from stepscope.analysis.model.profile import (
    Profile,
    Sample,
    saves,
    share_in,
    total_us,
    up_to_the_model,
)
from stepscope.analysis.model.spans import Array, Spans
from stepscope.analysis.model.timeline import Timeline
from stepscope.analysis.model.trace import Kind, Trace
from stepscope.store.samples import Frame, State

# What the whole trace says of a phase counts as much as this many samples of one place in it.
_PRIOR_SAMPLES = 2
_LONG_GAP_NS = 1_000_000
_PHASES = {
    Activity.LOADER: "data_loading",
    Activity.MODEL: "forward",
    Activity.BACKWARD: "backward",
    Activity.OPTIMIZER: "optimizer",
}


def moments(trace: Trace, samples: Sequence[Sample]) -> Array:
    """On the trace's clock, for those that were taken while it recorded."""
    return np.array([s.time_ns for s in samples if s.traced], np.int64) - trace.base_ns


def outside_the_model(trace: Trace, profile: Profile | None) -> Array:
    samples = [] if profile is None else profile.doing(Activity.OTHER)
    return moments(trace, [s for s in samples if not may_be_in_an_operator(s)])


def may_be_in_an_operator(sample: Sample) -> bool:
    if sample.state not in (State.NATIVE, State.UNKNOWN) or not sample.stack:
        return False
    leaf = sample.stack[-1]
    own = (
        code.origin(leaf) is not Origin.RUNTIME and code.package(leaf) not in code.NUMERIC_LIBRARIES
    )
    return (own or code.package(leaf) == "torch") and not saves(sample.stack)


class SampledSteps:
    """With no trace, so that all of the host's time counts."""

    def __init__(self, profile: Profile) -> None:
        self.profile = profile

    @property
    def on_a_device(self) -> bool:
        return self.profile.settings.device != "CPU"

    @property
    def sees_the_device(self) -> bool:
        return False

    def owners(self, samples: Sequence[Sample]) -> list[Owner]:
        """A model's call is not followed into the model."""
        return owners.owners(list(map(up_to_the_model, samples)), self.profile.loop_depth)

    def exposed_us(self, samples: Sequence[Sample]) -> float:
        return total_us(samples)


class SampledTrace(SampledSteps):
    def __init__(self, profile: Profile, timeline: Timeline, host: Phases) -> None:
        super().__init__(profile)
        self.timeline, self.host = timeline, host
        self._idle = timeline.in_steps - timeline.device.spans() if len(timeline.device) else None
        if self._idle is None:
            self._mark_compute_outside_modules()
        self._mark_waits_for_other_ranks()

    @property
    def on_a_device(self) -> bool:
        return self._idle is not None or super().on_a_device

    @property
    def sees_the_device(self) -> bool:
        return self._idle is not None

    def places_in(self, spans: Spans) -> list[Place]:
        """Where the training thread was during these spans of the trace."""
        traced = [sample for sample in self.profile.samples if sample.traced]
        within = spans.holds(moments(self.timeline.trace, traced))
        found = [sample for sample, is_in in zip(traced, within, strict=True) if is_in]
        largest = owners.innermost_owners(found, self.profile.loop_depth)[:1]
        return largest[0].where if largest and 2 * largest[0].us > total_us(found) else []

    def exposed_us(self, samples: Sequence[Sample]) -> float:
        """With a device, host time counts only while the device starves."""
        if self._idle is None or not samples:
            return total_us(samples)
        if self.profile.pauses(samples):  # No queue of work lasts that long.
            return total_us(samples)
        phase = self.host[_PHASES.get(samples[0].activity, "other")] or self.timeline.in_steps
        if share_in(samples, State.NATIVE) < 0.5:
            phase = (phase - self._in_operators) or phase
        share = self._share_in(samples, self._idle, (phase & self._idle).total / phase.total)
        return min(share * total_us(samples), self.device_idle_us)

    @cached_property
    def device_idle_us(self) -> float:
        """In a step that the profiler does not slow down. The device's work is the same in it."""
        busy = self.timeline.device.spans().within(self.timeline.steps)
        return max(self.profile.step_us - float(np.median(busy)) / 1000, 0)

    @cached_property
    def _in_operators(self) -> Spans:
        timeline = self.timeline
        is_range = timeline.trace.of_kind(timeline.host, Kind.RANGE)
        return timeline.host.spans(~is_range & timeline.on_training_track)

    def per_step_us(self, spans: Spans) -> float:
        return float(np.median(spans.within(self.timeline.steps))) / 1000

    def _share_in(self, samples: Sequence[Sample], spans: Spans, prior: float) -> float:
        hits = spans.holds(moments(self.timeline.trace, samples))
        return float(hits.sum() + _PRIOR_SAMPLES * prior) / (len(hits) + _PRIOR_SAMPLES)

    def _mark_compute_outside_modules(self) -> None:
        """A loss, or a model of plain functions. Only the trace tells it from a metric."""
        others = self.profile.doing(Activity.OTHER)
        suspects = [s for s in others if may_be_in_an_operator(s)]
        if not suspects:
            return
        elsewhere = (
            self.host["other"] | self._long_gaps()
            if self.timeline.is_operator.any()
            else self._after_backward()
        )
        unexplained = self.per_step_us(elsewhere) - (total_us(others) - total_us(suspects))
        prior = min(max(unexplained, 0) / total_us(suspects), 1)
        for line in owners.grouped(others, innermost_line).values():
            native = [sample for sample in line if may_be_in_an_operator(sample)]
            if not native or self.profile.pauses(line) or total_us(native) < total_us(line) / 5:
                continue
            if self._share_in(native, elsewhere, prior) < 0.5:
                for sample in line:
                    sample.activity = Activity.MODEL

    def _long_gaps(self) -> Spans:
        """Between operators. Native code that runs there is another library's."""
        gaps = self.timeline.in_steps - self._in_operators - self.host["data_loading"]
        long = gaps.end - gaps.start > _LONG_GAP_NS
        return Spans(gaps.start[long], gaps.end[long])

    def _after_backward(self) -> Spans:
        """A light window cannot tell what lies between the model's call and backward."""
        backward, forward = self.host["backward"], self.host["forward"]
        if not forward or not backward:
            return Spans.of(backward.end[-1:], self.timeline.steps.end[-1:][: len(backward)])
        last_forward = forward.end[np.maximum(np.searchsorted(forward.end, backward.start) - 1, 0)]
        return self.host["other"] - Spans.of(last_forward, backward.start)

    def _mark_waits_for_other_ranks(self) -> None:
        """Such as `work.wait()`, which has no Python frame of its own."""
        waits, rest = self.host["communication"], self.host["other"]
        if not waits:
            return
        blocked = [s for s in self.profile.samples if s.state is State.BLOCKED]
        blocked = [s for s in blocked if s.activity in (Activity.OTHER, Activity.MODEL)]
        for line in owners.grouped(blocked, innermost_line).values():
            fits = self.per_step_us(rest) < total_us(line) / 2 <= self.per_step_us(waits)
            if self._share_in(line, waits, float(fits)) > 0.5 and not self.profile.pauses(line):
                for sample in line:
                    sample.activity = Activity.COMMUNICATION


def mark_compute_outside_modules(profile: Profile) -> None:
    """With no trace, a loss or a wait for the device cannot be told from a tensor metric."""
    for line in owners.grouped(profile.doing(Activity.OTHER), innermost_line).values():
        known = [sample for sample in line if sample.state is not State.UNKNOWN] or line
        if total_us(filter(may_be_in_an_operator, known)) >= total_us(known) / 5:
            for sample in line:
                sample.activity = Activity.MODEL


def innermost_line(sample: Sample) -> Frame | None:
    return next((f for f in sample.stack[::-1] if code.origin(f) is not Origin.RUNTIME), None)
