"""One rank's samples with what its trace adds: how much of their time a step would gain."""

from collections.abc import Sequence

from stepscope import classify
from stepscope.analysis.metrics import owners
from stepscope.analysis.metrics.starvation import Starvation
from stepscope.analysis.model.digest import TraceAtSamples
from stepscope.analysis.model.profile import (
    Profile,
    Sample,
    may_be_in_an_operator,
    may_wait_for_the_device,
    share_in,
    total_us,
)
from stepscope.classify import Activity, Origin
from stepscope.store.samples import Frame, State

# What the whole trace says of a phase counts as much as this many samples of one place in it.
_PRIOR_SAMPLES = 2


class SampledSteps:
    """With nothing known of a device, all of the host's time counts."""

    def __init__(self, profile: Profile, rank: int, trace: TraceAtSamples | None = None) -> None:
        self.profile, self.rank, self.trace = profile, rank, trace
        self._starvation = profile.device and Starvation(profile, profile.device)
        self.sees_the_device = bool(
            self._starvation or (trace and trace.device_busy_us is not None)
        )
        self.on_a_device = self.sees_the_device or profile.settings.device != "CPU"
        self.lacks_the_device = self.on_a_device and not self.sees_the_device
        if trace is not None:
            if self.sees_the_device:
                self._mark_waits_for_the_device(trace)
            else:
                self._mark_compute_outside_modules(trace)
            self._mark_waits_for_other_ranks(trace)

    def exposed_us(self, samples: Sequence[Sample]) -> float:
        """With a device, host time counts only while the device starves."""
        if self._starvation:
            return self._starvation.during_us(samples)
        if self.trace is None or not self.sees_the_device or not samples:
            return total_us(samples)
        if self.profile.pauses(samples):  # The traced steps may have none of them.
            return min(total_us(samples), self.device_idle_us)
        phase, shares = samples[0].activity.phase, self.trace.idle_shares
        priors = shares.get(phase) or shares.get("other", (1, 1))
        prior = priors[share_in(samples, State.NATIVE) < 0.5]
        share = _share_at(samples, self.trace.device_idle_ns, prior)
        return min(share * total_us(samples), self.device_idle_us)

    def beside_training_us(self, samples: Sequence[Sample]) -> float:
        """For work with kernels of its own. Its first sync also waits for the steps before it."""
        is_untraced = self.trace is not None and not any(sample.traced for sample in samples)
        if is_untraced and self.sees_the_device:
            return min(total_us(samples), self.device_idle_us)
        return total_us(samples)

    @property
    def device_idle_us(self) -> float:
        """Gives the device's idle time in a step that the profiler does not slow."""
        if self.profile.device:
            return self.profile.device.most_idle_us()
        return max(self.profile.step_us - ((self.trace and self.trace.device_busy_us) or 0), 0)

    def _mark_compute_outside_modules(self, trace: TraceAtSamples) -> None:
        """Only the trace tells a loss, or a model of plain functions, from a metric."""
        others = self.profile.doing(Activity.OTHER)
        suspects = [s for s in others if may_be_in_an_operator(s)]
        if not suspects:
            return
        unexplained = trace.outside_compute_us - (total_us(others) - total_us(suspects))
        prior = min(max(unexplained, 0) / total_us(suspects), 1)
        for line in owners.grouped(others, innermost_line).values():
            native = [sample for sample in line if may_be_in_an_operator(sample)]
            if not native or self.profile.pauses(line) or total_us(native) < total_us(line) / 5:
                continue
            if _share_at(native, trace.outside_compute_ns, prior) < 0.5:
                for sample in line:
                    sample.activity = Activity.MODEL

    def _mark_waits_for_the_device(self, trace: TraceAtSamples) -> None:
        """Such a wait would otherwise count for the function that it lies in."""
        others = self.profile.doing(Activity.OTHER)
        native_us = total_us(filter(may_be_in_an_operator, others))
        others = [sample for sample in others if sample.state is not State.PYTHON]
        stored = self.profile.stored
        syncs = {stored.job.frames[number] for number in stored.syncs}
        for frame, line in owners.grouped(others, innermost_line).items():
            spins = may_wait_for_the_device(line)
            prior = min(trace.device_waits_us / native_us, 1) if spins else 0
            if frame in syncs and not any(sample.traced for sample in line):
                prior = 1
            if _share_at(line, trace.device_wait_ns, prior) > 0.5:
                for sample in line:
                    sample.activity = Activity.WAITING_FOR_THE_DEVICE

    @property
    def device_waits_us(self) -> float:
        """Gives the time in a step for which the host waits for the device."""
        if self.profile.device:
            return self.profile.device.awaited_us
        return self.trace.device_waits_us if self.trace else 0

    def _mark_waits_for_other_ranks(self, trace: TraceAtSamples) -> None:
        """Finds calls such as `work.wait()`, which have no Python frame of their own."""
        blocked = [s for s in self.profile.samples if s.state is State.BLOCKED]
        blocked = [s for s in blocked if s.activity in (Activity.OTHER, Activity.MODEL)]
        for line in owners.grouped(blocked, innermost_line).values():
            fits = trace.other_us < total_us(line) / 2 <= trace.communication_us
            if _share_at(line, trace.communicating_ns, fits) > 0.5 and not self.profile.pauses(
                line
            ):
                for sample in line:
                    sample.activity = Activity.COMMUNICATION


def _share_at(samples: Sequence[Sample], times_ns: list[int], prior: float) -> float:
    traced = [sample.time_ns for sample in samples if sample.traced]
    hits = sum(map(set(times_ns).__contains__, traced))
    return (hits + _PRIOR_SAMPLES * prior) / (len(traced) + _PRIOR_SAMPLES)


def mark_compute_outside_modules(profile: Profile) -> None:
    """With no trace, a loss or a wait for the device cannot be told from a tensor metric."""
    for line in owners.grouped(profile.doing(Activity.OTHER), innermost_line).values():
        known = [sample for sample in line if sample.state is not State.UNKNOWN] or line
        if total_us(filter(may_be_in_an_operator, known)) >= total_us(known) / 5:
            for sample in line:
                sample.activity = Activity.MODEL


def innermost_line(sample: Sample) -> Frame | None:
    return next((f for f in sample.stack[::-1] if classify.origin(f) is not Origin.RUNTIME), None)
