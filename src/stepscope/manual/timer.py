"""One named timer."""

from time import perf_counter
from typing import Any, Literal, overload

from stepscope.backends import marks, registry
from stepscope.manual import device_clock

Mode = Literal["sync", "events", "host"]


class Timer:
    """Adds up the spans between `start` and `stop`. Get one from `Timers`."""

    __slots__ = ("_began", "_count", "_event", "_mode", "_spans", "_total", "name")

    def __init__(self, name: str, mode: Mode) -> None:
        self.name = name
        # None keeps a timer that has no device to wait for on its shortest path.
        self._mode = mode if mode != "host" and registry.accelerator_possible() else None
        self._began: float | None = None
        self._total = 0.0
        self._count = 0
        self._event: Any = None
        self._spans = device_clock.EventSpans()

    def start(self) -> None:
        if self._began is not None:
            raise RuntimeError(f"timer {self.name!r} is already started; stop it first")
        if self._mode is not None:
            self._begin_on_device()
        if marks.current is not None:
            marks.current.begin(self, self.name)
        self._count += 1
        self._began = perf_counter()

    def stop(self) -> None:
        began = self._began
        if began is None:
            raise RuntimeError(f"timer {self.name!r} is not started, so it cannot be stopped")
        self._began = None
        self._total += perf_counter() - began if self._mode is None else self._end_on_device(began)
        if marks.current is not None:
            marks.current.end(self)

    def __enter__(self) -> "Timer":
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._began is not None:
            self.stop()

    def reset(self) -> None:
        """Forget all spans, and stop if running."""
        self._began, self._event, self._total, self._count = None, None, 0.0, 0
        self._spans.clear()
        if marks.current is not None:
            marks.current.end(self)

    @overload
    def elapsed(self, reset: bool = True, return_num: Literal[False] = False) -> float: ...
    @overload
    def elapsed(self, reset: bool = True, *, return_num: Literal[True]) -> tuple[float, int]: ...
    @overload
    def elapsed(self, reset: bool, return_num: bool) -> float | tuple[float, int]: ...
    def elapsed(self, reset: bool = True, return_num: bool = False) -> float | tuple[float, int]:
        """Seconds so far, and with `return_num` the number of spans. A running timer runs on."""
        if self._began is not None:
            self._total += self._end_on_device(self._began)
            self._begin_on_device()
            self._began = perf_counter()
        self._total += self._spans.take_seconds(wait=True)
        total, count = self._total, self._count
        if reset:
            self._total, self._count = 0.0, int(self._began is not None)
        return (total, count) if return_num else total

    def _begin_on_device(self) -> None:
        if self._mode == "sync":
            device_clock.synchronize()
        elif self._mode == "events":
            self._event = device_clock.record_event()

    def _end_on_device(self, began: float) -> float:
        """The seconds that are known by now."""
        first, self._event = self._event, None
        if first is not None and (last := device_clock.record_event()) is not None:
            self._spans.add(first, last)
            return self._spans.take_seconds(wait=False)
        if self._mode == "sync":
            device_clock.synchronize()
        return perf_counter() - began
