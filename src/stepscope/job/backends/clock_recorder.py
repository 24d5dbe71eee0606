"""A window with no profiler of torch's: steps, phases and ranges, by the host's clock alone.

It is for a build of torch with no gate, where a range that outlives a window can crash the job.
"""

import json
import os
from collections import deque
from contextlib import ExitStack
from pathlib import Path
from time import time_ns

from stepscope.job.backends import marks, ranges
from stepscope.job.backends.backend import Export
from stepscope.util.unpatched import get_native_id

_BYTES_FOR_A_RANGE = 600
Range = tuple[str, int, int]


class ClockRecorder:
    any_thread_can_cut = True

    def __init__(self, staging: Path, warning: str) -> None:
        self._path, self._warning = staging / "trace.json", warning
        self._hooks = ExitStack()
        self._step: Range | None = None
        self._ended: deque[tuple[Range, int]] = deque()

    def prepare(self, first_step: int) -> None:
        pass

    def record(self, step: int) -> None:
        self._hooks.enter_context(marks.live(_begin, self._end))
        ranges.repeat_as_marks(self._hooks)
        ranges.mark_phases(self._hooks, _begin, self._end)
        self.mark(step)

    def mark(self, step: int) -> None:
        with marks.between_steps():
            self._end_step()
            self._step = _begin(f"ProfilerStep#{step}")

    def _end(self, begun: Range) -> None:
        self._ended.append((begun, time_ns()))

    def _end_step(self) -> None:
        step, self._step = self._step, None
        if step is not None:
            self._end(step)

    def can_cut(self, wait_s: float) -> bool:
        return True

    def stop(self, *, between_steps: bool) -> None:
        self._hooks.close()
        self._end_step()

    def leave_thread(self) -> None:
        pass

    def forget(self) -> None:
        self._hooks.close()

    def export(self, *, keep: bool) -> Export | None:
        if not keep or not (ended := list(self._ended)):
            return None
        base_ns = min(start_ns for (_, _, start_ns), _ in ended)
        common = {"ph": "X", "cat": "user_annotation", "pid": os.getpid()}
        events = [
            common
            | {
                "name": name,
                "tid": thread,
                "ts": (start - base_ns) / 1e3,
                "dur": (end - start) / 1e3,
            }
            for (name, thread, start), end in ended
        ]
        self._path.write_text(json.dumps({"baseTimeNanoseconds": base_ns, "traceEvents": events}))
        return Export(self._path, [self._warning])

    def bytes_to_close(self, recorded_bytes: int) -> int:
        return len(self._ended) * _BYTES_FOR_A_RANGE


def _begin(name: str) -> Range:
    return name, get_native_id(), time_ns()
