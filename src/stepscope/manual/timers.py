"""A group of named timers, as in Megatron-style trainers."""

import math
from collections.abc import Iterable
from typing import Any, Literal, Protocol, get_args, overload

from stepscope.manual.timer import Mode, Timer
from stepscope.runtime.identity import process_group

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
        """A line with each timer's total, count, average and share of `e2e_cost`, all in `unit`.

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
        """Write each timer's seconds as the scalar `<name>-time`."""
        _above_zero("normalizer", normalizer)
        for timer in self._named(names):
            writer.add_scalar(f"{timer.name}-time", timer.elapsed(reset) / normalizer, iteration)

    def min_max(
        self, names: Names = None, reset: bool = False, group: Any = None
    ) -> dict[str, tuple[float, float]]:
        """Each timer's least and most seconds among the ranks that have it. A collective."""
        return _spreads({timer.name: timer.elapsed(reset) for timer in self._named(names)}, group)

    def _named(self, names: Names) -> list[Timer]:
        """A timer that has not been used yet, such as one for evaluation, is left out."""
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
