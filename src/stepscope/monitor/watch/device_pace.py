"""Holds a rank's steps back until the device's times of them have come.

A host that runs ahead has many short steps and then a long one, while the device keeps its pace.
So a step counts for as long as it took on the device.
"""

import numpy as np

from stepscope.monitor.watch.ring import Steps
from stepscope.store.step_log import COLUMNS, with_device_times
from stepscope.store.step_sources import DEVICE_COLUMNS

_MOST_HELD = 20_000


class DevicePace:
    def __init__(self) -> None:
        self._steps: Steps = np.zeros((0, len(COLUMNS)), np.int64)
        self._rows: Steps = np.zeros((0, len(DEVICE_COLUMNS)), np.int64)

    @property
    def holds_steps(self) -> bool:
        return len(self._steps) > 0

    def add_steps(self, steps: Steps) -> None:
        self._steps = np.concatenate((self._steps, steps))

    def add_rows(self, rows: list[list[int]]) -> None:
        self._rows = np.concatenate((self._rows, np.array(rows, np.int64)))[-_MOST_HELD:]

    def take(self, *, more_rows_come: bool, is_cut_off: bool = False) -> Steps:
        """Gives rows with PACED_COLUMNS. When the job is cut off, it gives all that are held."""
        count = known = int((self._steps[:, 0] <= self._rows[:, 0].max(initial=-1)).sum())
        if is_cut_off or not more_rows_come or len(self._steps) > _MOST_HELD:
            count = len(self._steps)
        paced = with_device_times(self._steps[:count], self._rows)
        if more_rows_come and count > known:
            # The host's waits fall unevenly among these, and would look like slow steps.
            paced[known:, 1] = paced[known:, 1].mean()
        self._steps = self._steps[count:]
        if count:
            self._rows = self._rows[self._rows[:, 0] > paced[-1, 0]]
        return paced
