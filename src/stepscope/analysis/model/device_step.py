"""A mean step on the device's timeline, as the watch's events have timed it."""

from collections import Counter
from collections.abc import Iterable
from statistics import fmean

from msgspec import Struct

from stepscope.store.run_log import Kind, Period
from stepscope.store.step_log import DEVICE_PHASES, FEWEST_TIMED

_FEWEST_READINGS = 3
DEVICE_PHASE_NAMES = {
    "other": "the time before the batch",
    "data": "data loading",
    "forward": "forward",
    "backward": "backward",
    "optimizer": "the update",
}


class DeviceStep(Struct):
    # Both are by the step log's phases. The second is the part in which the device surely worked.
    phases_us: dict[str, float]
    busy_us: dict[str, float]
    # By the samples, the host waits for the device for this long, so it cannot idle then.
    awaited_us: float = 0
    # By the driver's utilisation, where it has told that of a device which the rank has alone.
    utilised_us: float = 0

    @property
    def step_us(self) -> float:
        return sum(self.phases_us.values())

    def us(self, *phases: str) -> float:
        return sum(self.phases_us[phase] for phase in phases)

    def doubtful_us(self, *phases: str) -> float:
        """Gives the time for which the events do not show the device to be busy."""
        return sum(self.phases_us[phase] - self.busy_us[phase] for phase in phases)

    def most_idle_us(self, *phases: str) -> float:
        """With no phase named, it is of the whole step."""
        witnessed_us = max(self.awaited_us, self.utilised_us)
        return min(self.doubtful_us(*phases or DEVICE_PHASES), self.step_us - witnessed_us)


def device_step(periods: Iterable[Period]) -> DeviceStep | None:
    """Gives None if too few of their steps were timed."""
    totals, percents = Counter[str](), []
    for period in periods:
        sampled_us = sum(us for _, kind, _, us in period.samples if kind == Kind.ORDINARY_STEP)
        totals.update(period.device_us, sampled=sampled_us, in_syncs=period.sync_us)
        totals.update(timed=period.device_steps, steps=period.ordinary_steps)
        is_alone = (health := period.health) is not None and health.processes == 1
        if health and is_alone and period.ordinary_steps and not period.long_steps:
            percents += [] if health.utilisation is None else [health.utilisation]
    if 2 * totals["timed"] <= min(totals["steps"], 2 * FEWEST_TIMED - 1):
        return None
    phases_us, busy_us = (
        {phase: round(totals[f"{phase}{part}_us"] / totals["timed"], 1) for phase in DEVICE_PHASES}
        for part in ("", "_busy")
    )
    step_us, share = sum(phases_us.values()), min(totals["in_syncs"] / (totals["sampled"] or 1), 1)
    utilised = fmean(percents) / 100 if len(percents) >= _FEWEST_READINGS else 0
    if step_us <= 0:
        return None
    return DeviceStep(phases_us, busy_us, round(share * step_us, 1), round(utilised * step_us, 1))
