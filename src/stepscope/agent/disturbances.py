"""The steps that a window slows down, on this rank or another. The watch does not judge them."""

from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepscope.agent.machine import NEVER
from stepscope.config.request import Request

# A close on another rank may still be felt this many steps on.
_AFTERMATH = 10


@dataclass
class Stretch:
    first: int
    last: int = NEVER


class Disturbances:
    def __init__(self) -> None:
        self._ours: deque[Stretch] = deque(maxlen=32)
        self._elsewhere: Request | None = None

    def begin(self, step: int) -> Stretch:
        self._ours.append(stretch := Stretch(step))
        return stretch

    def expect_elsewhere(self, request: Request | None) -> None:
        self._elsewhere = request

    def covers(self, step: int) -> bool:
        return bool(self.among(np.array([step]))[0])

    def among(self, steps: NDArray[Any]) -> NDArray[np.bool_]:
        found, first = np.zeros(len(steps), bool), int(steps[0])
        for stretch in list(self._ours):
            if stretch.last >= first:
                found |= (steps >= stretch.first) & (steps <= stretch.last)
        if (request := self._elsewhere) is not None:
            config, since = request.config, steps - request.start_step
            length = config.warmup + config.active + _AFTERMATH
            end = min(((config.window_count or NEVER) - 1) * config.period + length, NEVER)
            found |= (since >= 0) & (since < end) & (since % config.period < length)
        return found
