"""How long the device may have starved during some of a run's samples.

The watch knows for each phase how long the device was still behind the host at its end. The rest of
the phase, in which it may have idled, is the host's last time before that end. The samples have no
times, but their lines give their order in the loop, and so tell which of them come last.
"""

from collections.abc import Sequence

from stepscope import classify
from stepscope.analysis.metrics.owners import grouped
from stepscope.analysis.model.device_step import DeviceStep
from stepscope.analysis.model.profile import Sample, may_be_in_an_operator, total_us
from stepscope.classify import Activity, Origin, Stack

Position = tuple[bool, tuple[int, ...]]
_LAST: Position = (True, (2**31,))
# Forward's own kernels take about half as long as backward's, and seldom more than this.
_USUAL_FORWARD, _LONGEST_FORWARD = 0.5, 1.25


class Starvation:
    def __init__(self, samples: Sequence[Sample], step_end: Stack, device: DeviceStep) -> None:
        """The samples are weighed as time in one step, which is counted from that stack."""
        self._device = device
        loop = list(classify.without_ours(step_end))
        while loop and classify.origin(loop[-1]) is Origin.RUNTIME:
            loop.pop()
        self._step_end = tuple(frame.line for frame in loop)
        placed = [
            (self._position(sample.stack), sample)
            for sample in samples
            if sample.activity is not Activity.LOADER
        ]
        self._placed = sorted(placed, key=lambda pair: pair[0])
        by_stack = [(at, classify.activity(sample.stack)) for at, sample in self._placed]
        self._backward = max((at for at, a in by_stack if a is Activity.BACKWARD), default=_LAST)
        in_the_model = (at for at, activity in by_stack if activity is Activity.MODEL)
        self._model = min([*in_the_model, self._backward])
        if not device.us("backward"):  # The whole step is then one phase.
            self._model = self._backward = _LAST

    def during_us(self, samples: Sequence[Sample]) -> float:
        parts = grouped(samples, self._part).items()
        return sum(max(min(total_us(its), self._room_us(part, its)), 0) for part, its in parts)

    def at_most_us(self, samples: Sequence[Sample]) -> float:
        phases = {"before": ("other", "forward")}
        return sum(
            min(total_us(its), self._device.most_idle_us(*phases.get(part, (part,))))
            for part, its in grouped(samples, self._part).items()
        )

    def _position(self, stack: Stack) -> Position:
        """A step begins with the lines that follow the update."""
        lines = tuple(frame.line for frame in stack)
        return lines[: len(self._step_end)] <= self._step_end, lines

    def _part(self, sample: Sample) -> str:
        if sample.activity is Activity.LOADER:
            return "data"
        if classify.activity(sample.stack) is Activity.BACKWARD:
            return "backward"
        at = self._position(sample.stack)
        return "before" if at < self._model else "forward" if at < self._backward else "optimizer"

    def _room_us(self, part: str, samples: list[Sample]) -> float:
        at = self._position(max(samples, key=lambda sample: sample.us).stack)
        if part == "before":
            later_us = self._from_the_next_launch_us(at, self._backward)
            return self._device.doubtful_us("other", "forward") - later_us
        if part == "optimizer":
            return self._device.doubtful_us(part) - self._from_the_next_launch_us(at, _LAST)
        if part == "forward":
            return self._in_forward_us(at, is_in_a_module=samples[0].activity is Activity.MODEL)
        return self._device.doubtful_us(part)

    def _between(self, start: Position, end: Position) -> list[Sample]:
        return [sample for at, sample in self._placed if start <= at < end]

    def _from_the_next_launch_us(self, start: Position, end: Position) -> float:
        """From a later line that launches or waits, the rest of the phase is that line's."""
        later = (at for at, sample in self._placed if at > start and may_be_in_an_operator(sample))
        first = min(next(later, _LAST), self._model if start < self._model else _LAST)
        return total_us(self._between(first, end))

    def _in_forward_us(self, at: Position, *, is_in_a_module: bool) -> float:
        """No event lies between the model's kernels and the host's work behind them.

        So only what is clearly more than those kernels could take is counted.
        """
        device, on_the_host = self._device, self._between(self._model, self._backward)
        doubtful_us, busy_us = device.doubtful_us("forward"), device.busy_us["forward"]
        length_us = min(total_us(on_the_host), doubtful_us) + busy_us
        backward_us = device.us("backward")
        later_waits_us = total_us(filter(may_be_in_an_operator, self._between(at, self._backward)))
        is_hidden = not is_in_a_module and busy_us + later_waits_us > backward_us / 4
        if is_hidden or length_us <= _LONGEST_FORWARD * backward_us:
            return 0
        waits_us = total_us(filter(may_be_in_an_operator, on_the_host))
        return length_us - max(busy_us, waits_us, _USUAL_FORWARD * backward_us)
