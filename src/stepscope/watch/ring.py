"""Reads the meter's ring, off the training thread."""

from time import perf_counter, time

import numpy as np
from numpy.typing import NDArray

from stepscope.steps.meter import RECORD, SLOTS, meter

Steps = NDArray[np.int64]
_FIELDS = RECORD.size // 8
# The training thread may write this many more while we copy.
_MARGIN = 1024


class RingReader:
    def __init__(self) -> None:
        self._next = meter.written
        # Since the epoch.
        self.last_ended = 0.0

    def new_steps(self, model_share: float) -> Steps | None:
        """A row for each step since the last call, with `step_log.COLUMNS` but the last."""
        written = meter.written
        first = max(self._next, written - SLOTS + _MARGIN)
        if written - first < 2:
            return None
        # The last record stays, as the start of the next step.
        self._next = written - 1
        start, end = first % SLOTS * RECORD.size, written % SLOTS * RECORD.size
        raw = meter.ring[start:end] if start < end else meter.ring[start:] + meter.ring[:end]
        totals = np.frombuffer(raw).reshape(-1, _FIELDS)
        self.last_ended = time() - (perf_counter() - float(totals[-1, 1]))
        steps: Steps = ((totals[1:] - totals[:-1]) * 1e6).astype(np.int64)
        steps[:, 0] = totals[1:, 0] - 1
        steps[:, 3] -= steps[:, 2]
        # The CPU clock is another one when the steps move to another thread.
        np.maximum(steps, 0, out=steps)
        _, wall, data, before, backward, optimizer, *_ = steps.T
        untimed = np.maximum(wall - data - backward - optimizer, before)
        loop = before - np.minimum(before, (model_share * untimed).astype(np.int64))
        steps[:, 3] -= loop
        return np.column_stack((steps, loop))
