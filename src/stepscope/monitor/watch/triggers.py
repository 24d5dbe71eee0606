"""Feeds the detectors that the config asks for. One lasting change raises one alarm."""

from collections.abc import Iterable
from typing import NamedTuple

from stepscope.monitor.watch.detectors import Drift, Growth, Slowdown

WARM_UP_STEPS = 5


class Alarm(NamedTuple):
    kind: str
    step: int
    message: str


class Alarms:
    def __init__(self, factors: dict[str, float]) -> None:
        self._factors = factors
        self._warm_up_left = WARM_UP_STEPS
        self._forget_pace()
        self._forget_memory()

    def _forget_pace(self) -> None:
        slowdown, drift = map(self._factors.get, ("slowdown", "drift"))
        self._pace: dict[str, Slowdown | Drift] = {}
        if slowdown:
            self._pace["slowdown"] = Slowdown(slowdown)
        if drift:
            self._pace["drift"] = Drift(drift)

    def _forget_memory(self) -> None:
        factor = self._factors.get("memory_growth")
        self._memory = [Growth(factor, "host"), Growth(factor, "device")] if factor else []

    def on_steps(self, steps: Iterable[tuple[int, int]]) -> Alarm | None:
        """Takes (step, wall time). What is over by the last of them is not worth a window."""
        steps = list(steps)
        skipped, self._warm_up_left = self._warm_up_left, max(self._warm_up_left - len(steps), 0)
        for kind, detector in self._pace.items():
            alarm, observe = None, detector.observe
            for step, wall_us in steps[skipped:]:
                message = observe(wall_us)
                alarm = None if message is None else alarm or Alarm(kind, step, message)
            if alarm is not None:
                self._forget_pace()
                return alarm
        return None

    def on_memory(self, step: int, host: int, device: int | None) -> Alarm | None:
        for detector, used in zip(self._memory, (host, device or 0), strict=False):
            if not self._warm_up_left and (message := detector.observe(used)):
                self._forget_memory()
                return Alarm("memory_growth", step, message)
        return None
