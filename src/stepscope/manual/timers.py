"""A group of named timers, as in Megatron-style trainers."""

import math
from collections import deque
from collections.abc import Iterable
from time import perf_counter
from typing import Any, Literal, Protocol, get_args, overload

from stepscope.job.backends import marks, registry
from stepscope.job.backends.registry import current_backend
from stepscope.protocol.identity import process_group

# Makes a timer include the work that its span queued on the accelerator.


def synchronize() -> None:
    """Waits for the device, except while a graph is being captured, which that would ruin."""
    if not (backend := current_backend()).capturing_a_graph():
        backend.synchronize()


def record_event() -> Any:
    """Records an event on the current stream. None where the host's clock has to do."""
    backend = current_backend()
    if backend.runtime is None or backend.capturing_a_graph():
        return None
    event = backend.runtime.Event(enable_timing=True)
    event.record()
    return event


class EventSpans:
    """Spans between device events, which the device may not have reached yet."""

    def __init__(self) -> None:
        self._pending: deque[tuple[Any, Any]] = deque()

    def add(self, began: Any, ended: Any) -> None:
        self._pending.append((began, ended))

    def take_seconds(self, *, wait: bool) -> float:
        seconds = 0.0
        while self._pending and (wait or all(event.query() for event in self._pending[0])):
            began, ended = self._pending.popleft()
            began.synchronize()
            ended.synchronize()
            seconds += began.elapsed_time(ended) / 1000
        return seconds

    def clear(self) -> None:
        self._pending.clear()


Mode = Literal["sync", "events", "host"]


class Timer:
    """One named timer.

    Adds up the spans between `start` and `stop`. Get one from `Timers`.
    """

    __slots__ = ("_began", "_count", "_event", "_mode", "_spans", "_total", "name")

    def __init__(self, name: str, mode: Mode) -> None:
        self.name = name
        # None keeps a timer that has no device to wait for on its shortest path.
        self._mode = mode if mode != "host" and registry.accelerator_possible() else None
        self._began: float | None = None
        self._total = 0.0
        self._count = 0
        self._event: Any = None
        self._spans = EventSpans()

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
        """Forgets all spans, and stops if running."""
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
            synchronize()
        elif self._mode == "events":
            self._event = record_event()

    def _end_on_device(self, began: float) -> float:
        """Returns the seconds that are known by now."""
        first, self._event = self._event, None
        if first is not None and (last := record_event()) is not None:
            self._spans.add(first, last)
            return self._spans.take_seconds(wait=False)
        if self._mode == "sync":
            synchronize()
        return perf_counter() - began


Names = Iterable[str] | None
_SECONDS_IN = {"min": 60.0, "s": 1.0, "ms": 1e-3}


class ScalarWriter(Protocol):
    def add_scalar(self, tag: str, value: float, step: int, /) -> object: ...


class Timers:
    """`mode` says how the accelerator's work is counted: "sync", "events", or "host" for not."""

    def __init__(self, mode: Mode = "sync") -> None:
        if mode not in get_args(Mode):
            raise ValueError(f"mode is {mode!r}, expected one of {get_args(Mode)}")
        self._mode = mode
        self._timers: dict[str, Timer] = {}

    def __call__(self, name: str) -> Timer:
        try:
            return self._timers[name]
        except KeyError:
            return self._timers.setdefault(name, Timer(name, self._mode))

    @overload
    def log(
        self,
        names: Names = None,
        normalizer: float = 1.0,
        reset: bool = True,
        return_dict: Literal[False] = False,
        e2e_cost: float | None = None,
        skip_zero: bool = True,
        *,
        unit: str = "min",
        across_ranks: bool = False,
    ) -> str: ...
    @overload
    def log(
        self,
        names: Names = None,
        normalizer: float = 1.0,
        reset: bool = True,
        *,
        return_dict: Literal[True],
        e2e_cost: float | None = None,
        skip_zero: bool = True,
        unit: str = "min",
        across_ranks: bool = False,
    ) -> tuple[str, dict[str, float]]: ...
    def log(
        self,
        names: Names = None,
        normalizer: float = 1.0,
        reset: bool = True,
        return_dict: bool = False,
        e2e_cost: float | None = None,
        skip_zero: bool = True,
        *,
        unit: str = "min",
        across_ranks: bool = False,
    ) -> str | tuple[str, dict[str, float]]:
        """Returns a line with each timer's total, count, average and share of `e2e_cost`, all in
        `unit`.

        `across_ranks` adds minimum and maximum. It is a collective, so every rank must call it.
        """
        if unit not in _SECONDS_IN:
            raise ValueError(f"unit is {unit!r}, expected one of {tuple(_SECONDS_IN)}")
        divisor = _above_zero("normalizer", normalizer) * _SECONDS_IN[unit]
        parts, totals = [f"time ({unit})"], {}
        if e2e_cost is not None:
            parts.append(f"e2e_cost: {_above_zero('e2e_cost', e2e_cost):.4g}")
        readings = {
            timer.name: timer.elapsed(reset, return_num=True) for timer in self._named(names)
        }
        spreads = _spreads({n: s for n, (s, _) in readings.items()}) if across_ranks else {}
        for name in readings | spreads:
            seconds, count = readings.get(name, (0.0, 0))
            if skip_zero and not count and not any(spreads.get(name, ())):
                continue
            total = totals[name] = seconds / divisor
            details = [f"count {count}", f"avg {total / (count or 1):.4g}"]
            if e2e_cost is not None:
                details.append(f"{total / e2e_cost:.1%}")
            if name in spreads:
                least, most = spreads[name]
                details += [f"min {least / divisor:.4g}", f"max {most / divisor:.4g}"]
            parts.append(f"{name}: {total:.4g} ({', '.join(details)})")
        line = " | ".join(parts)
        return (line, totals) if return_dict else line

    def write(
        self,
        names: Names,
        writer: ScalarWriter,
        iteration: int,
        normalizer: float = 1.0,
        reset: bool = False,
    ) -> None:
        """Writes each timer's seconds as the scalar `<name>-time`."""
        _above_zero("normalizer", normalizer)
        for timer in self._named(names):
            writer.add_scalar(f"{timer.name}-time", timer.elapsed(reset) / normalizer, iteration)

    def min_max(
        self, names: Names = None, reset: bool = False, group: Any = None
    ) -> dict[str, tuple[float, float]]:
        """Returns each timer's least and most seconds among the ranks that have it.

        A collective.
        """
        return _spreads({timer.name: timer.elapsed(reset) for timer in self._named(names)}, group)

    def _named(self, names: Names) -> list[Timer]:
        # A timer that has not been used yet, such as one for evaluation, is left out.
        if names is None:
            return list(self._timers.values())
        wanted = dict.fromkeys([names] if isinstance(names, str) else names)
        return [self._timers[name] for name in wanted if name in self._timers]


def _above_zero(name: str, value: float) -> float:
    if not 0 < value < math.inf:
        raise ValueError(f"{name} is {value!r}, expected a number above 0")
    return value


def _spreads(seconds: dict[str, float], group: Any = None) -> dict[str, tuple[float, float]]:
    ranks = [seconds]
    if distributed := process_group():
        ranks *= distributed.get_world_size(group)
        distributed.all_gather_object(ranks, seconds, group=group)
    by_name: dict[str, list[float]] = {}
    for rank in ranks:
        for name, value in rank.items():
            by_name.setdefault(name, []).append(value)
    return {name: (min(values), max(values)) for name, values in by_name.items()}
