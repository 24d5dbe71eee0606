"""The steps that a window slows down, on this rank or another. The watch does not judge them."""

from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepscope.config.request import Request
from stepscope.steps.counter import NEVER

# A close on another rank may still be felt this many steps on.
_STEPS_AFTER_A_CLOSE = 10


@dataclass
class StepRange:
    first: int
    last: int = NEVER


class ProfiledSteps:
    def __init__(self) -> None:
        self._ours: deque[StepRange] = deque(maxlen=32)
        self._elsewhere: Request | None = None

    def begin(self, step: int) -> StepRange:
        self._ours.append(span := StepRange(step))
        return span

    def expect_elsewhere(self, request: Request | None) -> None:
        self._elsewhere = request

    def covers(self, step: int) -> bool:
        return bool(self.among(np.array([step]))[0])

    def among(self, steps: NDArray[Any]) -> NDArray[np.bool_]:
        found, first = np.zeros(len(steps), bool), int(steps[0])
        for span in list(self._ours):
            if span.last >= first:
                found |= (steps >= span.first) & (steps <= span.last)
        if (request := self._elsewhere) is not None:
            config, since = request.config, steps - request.start_step
            length = config.warmup + config.active + _STEPS_AFTER_A_CLOSE
            end = min(((config.window_count or NEVER) - 1) * config.period + length, NEVER)
            found |= (since >= 0) & (since < end) & (since % config.period < length)
        return found
