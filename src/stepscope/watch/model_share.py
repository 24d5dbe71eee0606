"""How much of the time before backward is spent in the model.

To time every module's call would slow the job, so the watch looks at the stack now and then.
"""

import random
import sys
from collections import deque
from time import perf_counter

from stepscope.base.thread_states import Call, current_stacks
from stepscope.steps.meter import meter

_LOOKS_KEPT = 200
# The first looks come quickly, at the start and whenever the pace has changed by this factor.
_FIRST_LOOKS, _QUICK_S, _USUAL_S = 40, 0.05, 1.5
_ANOTHER_PACE = 1.3
_TIMED = (
    "torch.autograd",
    "torch.optim.optimizer",
    "torch.utils.data.dataloader",
    "stepscope.watch.probes",
)
_MODEL = ("torch.nn.modules", "torch.nn.functional", "torch._functorch", "torch._inductor")


class ModelShare:
    def __init__(self) -> None:
        self._in_model: deque[bool] = deque(maxlen=_LOOKS_KEPT)
        self._random = random.Random()
        self._look_at = 0.0
        self._quick_looks = _FIRST_LOOKS
        self._pace_us: int | None = None

    @property
    def share(self) -> float:
        """Of the time that no probe measures."""
        return sum(self._in_model) / len(self._in_model) if self._in_model else 1.0

    def look(self, usual_us: int | None) -> float:
        """If it is time to. Returns how long to wait for the next."""
        now, self._pace_us = perf_counter(), self._pace_us or usual_us
        if usual_us and self._pace_us and self._differs(usual_us / self._pace_us):
            self._in_model.clear()
            self._pace_us, self._quick_looks, self._look_at = usual_us, _FIRST_LOOKS, now
        if now >= self._look_at:
            if (in_model := _in_model(current_stacks().get(meter.thread, []))) is not None:
                self._in_model.append(in_model)
            self._quick_looks -= 1
            mean_s = max(_QUICK_S, (usual_us or 0) / 1e7) if self._quick_looks > 0 else _USUAL_S
            # At random, or it would fall into step with the loop.
            self._look_at = now + self._random.uniform(0.1, 1.9) * mean_s
        return self._look_at - now

    def _differs(self, ratio: float) -> bool:
        rested = self._quick_looks < -_FIRST_LOOKS / 4  # Or uneven steps would keep it quick.
        return rested and max(ratio, 1 / ratio) > _ANOTHER_PACE


def _in_model(frames: list[Call]) -> bool | None:
    """None in what the probes time. A closure runs inside the optimizer, but is not part of it."""
    found = False
    for code, _, named in frames:
        module, name = named if isinstance(named, str) else "", code.co_name
        if "closure" in name:
            break
        if module.startswith(_TIMED) and name in ("backward", "wrapper", "__next__"):
            return None
        is_forward = name == "forward" and module not in sys.stdlib_module_names
        found = found or is_forward or module.startswith(_MODEL)
    return found
