"""What a change of the step time did on the device: more work, or the same work taking longer."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from stepscope.analysis.model.device_step import DeviceStep
from stepscope.store.step_log import DEVICE_PHASES

Cause = Literal["host", "device_work", "device_speed", "communication"]
_BEFORE_BACKWARD = ("other", "data", "forward")
_MOSTLY_BUSY = 0.7


class DeviceChange(NamedTuple):
    rank: int
    quick: DeviceStep
    slow: DeviceStep
    # The ranks whose own phases grew. The others only wait for them, in backward.
    ranks: list[int]

    def more_us(self, *phases: str) -> float:
        return self.slow.us(*phases) - self.quick.us(*phases)

    @property
    def more_idle_us(self) -> float:
        return self.slow.most_idle_us() - self.quick.most_idle_us()

    @property
    def phase(self) -> str:
        return max(DEVICE_PHASES, key=self.more_us)

    def grew_with_the_step(self, *phases: str) -> bool:
        """Tells whether they grew by at least half as large a share as the whole step did."""
        whole = self.more_us(*DEVICE_PHASES) / self.quick.step_us
        return self.more_us(*phases) > whole / 2 * self.quick.us(*phases) > 0

    @property
    def both_passes_grew(self) -> bool:
        """A backward pass that the host holds back says nothing of the device."""
        is_busy = self.slow.busy_us["backward"] > _MOSTLY_BUSY * self.slow.us("backward")
        grew = self.grew_with_the_step("backward") and self.grew_with_the_step(*_BEFORE_BACKWARD)
        return is_busy and grew

    def cause(self, *, has_several_ranks: bool) -> Cause | None:
        """Gives None where the device may also have idled for that time."""
        if self.both_passes_grew:
            # The update's work does not depend on the batch.
            return "device_speed" if self.grew_with_the_step("optimizer") else "device_work"
        if self.more_idle_us > self.more_us(*DEVICE_PHASES) / 2:
            return None
        return "communication" if self.phase == "backward" and has_several_ranks else "device_work"


def of_ranks(steps: Mapping[int, Sequence[DeviceStep | None]]) -> DeviceChange | None:
    """Takes each rank's quick and slow steps, and picks the rank whose own phases grew most."""
    changes = [
        DeviceChange(rank, quick, slow, [])
        for rank, (quick, slow) in steps.items()
        if quick and slow
    ]
    own_us = {each.rank: each.more_us(*_BEFORE_BACKWARD, "optimizer") for each in changes}
    if (most := max(changes, key=lambda each: own_us[each.rank], default=None)) is None:
        return None
    stands_out = own_us[most.rank] > most.more_us(*DEVICE_PHASES) / 8
    ranks = [rank for rank, us in own_us.items() if not stands_out or us > own_us[most.rank] / 2]
    return most._replace(ranks=ranks)
