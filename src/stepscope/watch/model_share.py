"""How much of the time before backward is spent in the model.

To time every module's call would slow the job, so this goes by the watch's stack samples.
"""

import dis
import sys
from collections import deque
from functools import lru_cache
from types import CodeType

from stepscope.base.thread_states import Call, line_of

_LOOKS_KEPT = 1000
# What was seen is forgotten when the pace has changed by this factor, but not more often than this.
_ANOTHER_PACE, _FEWEST_LOOKS = 1.3, 150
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
        self._waiting: deque[bool] = deque(maxlen=_LOOKS_KEPT // 3)
        self._pace_us: int | None = None

    def observe(self, frames: list[Call]) -> None:
        if (in_model := _in_model(frames)) is not None:
            self._in_model.append(in_model)
            self._waiting.append(bool(frames) and _waits_for_ranks(*frames[0]))

    @property
    def waiting(self) -> float:
        """The share of that time that goes to blocking calls of torch.distributed."""
        looks = list(self._waiting)
        return round(sum(looks) / len(looks), 3) if looks else 0.0

    def share(self, usual_us: int | None) -> float:
        """Of the time that no probe measures."""
        looks, self._pace_us = list(self._in_model), self._pace_us or usual_us
        ratio = usual_us / self._pace_us if usual_us and self._pace_us else 1
        if max(ratio, 1 / ratio) > _ANOTHER_PACE and len(looks) > _FEWEST_LOOKS:
            looks, self._pace_us = looks[-20:], usual_us
            self._in_model = deque(looks, maxlen=_LOOKS_KEPT)
        return sum(looks) / len(looks) if looks else 1.0


def _waits_for_ranks(code: CodeType, instruction: int, module: object) -> bool:
    if module == "torch.distributed.distributed_c10d":
        return True
    return "wait" in code.co_names and _calls_wait(code, line_of(code, instruction))


@lru_cache(256)
def _calls_wait(code: CodeType, line: int) -> bool:
    """A collective's `work.wait()` has no frame of its own."""
    named = (each.offset for each in dis.get_instructions(code) if each.argval == "wait")
    return any(line_of(code, offset) == line for offset in named)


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
