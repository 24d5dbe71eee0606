"""What is in the tensors, and where the first NaN or Inf came from."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from stepscope.dump import sources
from stepscope.dump.header import open_dump
from stepscope.dump.layouts import Values, values_of
from stepscope.errors import StepscopeError, describe


@dataclass
class DumpedTensor:
    """Minimum, maximum and mean are those of the finite values; of complex ones, the magnitude."""

    tensor: str
    shape: tuple[int, ...]
    type: str
    layout: str
    # Set when it could not be converted, so that padding counts too.
    problem: str | None
    min: float | None = None
    max: float | None = None
    mean: float | None = None
    nan: int = 0
    inf: int = 0


@dataclass
class DumpedOperator:
    name: str
    path: str
    time: int
    tensors: list[DumpedTensor]

    def non_finite(self, kind: str) -> list[DumpedTensor]:
        return [t for t in self.tensors if t.tensor.startswith(kind) and t.nan + t.inf]


@dataclass
class DumpInspection:
    # In the order in which they ran.
    operators: list[DumpedOperator] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def first_non_finite(self) -> DumpedOperator | None:
        return next((op for op in self.operators if op.non_finite("output")), None)


def inspect(
    paths: Iterable[Path], jobs: int | None, on_progress: Callable[[float, str], None]
) -> DumpInspection:
    result = DumpInspection()
    found = sources.find(paths, result.notes)
    for done, (source, outcome) in enumerate(sources.map_files(_operator, found, jobs), 1):
        if isinstance(outcome, DumpedOperator):
            result.operators.append(outcome)
        else:
            result.problems.append(f"{source.path}: {outcome or 'its process was killed'}")
        on_progress(done / len(found), source.path.name)
    result.operators.sort(key=lambda operator: operator.time)
    return result


def _operator(source: sources.DumpFile) -> DumpedOperator | str:
    try:
        with open_dump(source.path) as dump:
            tensors = list(map(_summary, values_of(dump, "auto")))
    except (OSError, StepscopeError, MemoryError, ValueError) as error:
        return describe(error)
    # The time is the largest number in the name, wherever a release of CANN puts it.
    numbers = [int(part[:20]) for part in source.name.split(".")[2:] if part.isdecimal()]
    time = max(numbers, default=dump.time)
    return DumpedOperator(source.name, str(source.path), time, tensors)


def _summary(values: Values) -> DumpedTensor:
    tensor, shape = values.tensor, values.arrangement.shape
    summary = DumpedTensor(tensor.label, shape, values.type.name, tensor.format, values.failure)
    least, most, share_of_sum = math.inf, -math.inf, 0.0
    with np.errstate(all="ignore"):
        for stored in values.blocks():
            block = stored.astype(np.float32) if stored.dtype == np.float16 else stored
            if block.dtype.kind in "fc" and not (finite := np.isfinite(block)).all():
                nan = int(np.isnan(block).sum())
                summary.nan += nan
                summary.inf += block.size - int(finite.sum()) - nan
                block = block[finite]
            if block.dtype.kind == "c":
                block = np.minimum(abs(block.astype(np.complex128)), np.finfo(float).max)
            if block.size:
                least, most = min(least, block.min().item()), max(most, block.max().item())
                # A sum of float64 values could overflow.
                share_of_sum += float(np.divide(block, values.count, dtype=np.float64).sum())
    if finite_count := values.count - summary.nan - summary.inf:
        summary.min, summary.max = least + 0, most + 0
        summary.mean = float(min(max(share_of_sum * (values.count / finite_count), least), most))
    return summary
