"""Reads what windows have seen of a job's values, and the series that the step log has of them."""

import glob
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import chain, islice
from math import isfinite
from pathlib import Path

import numpy as np
from msgspec import Struct

from stepscope.analysis import thresholds
from stepscope.analysis.model.spans import Array
from stepscope.errors import StepscopeError, describe
from stepscope.store import numerics
from stepscope.store.files import read_document
from stepscope.store.numerics import SERIES, Inspection, Number, Save, Size
from stepscope.store.step_log import Line

_BLOCK, _MOST_MARKS, _MOST_WINDOWS = 50, 100, 100


class Curve(Struct):
    """One series of one rank."""

    # For each stretch of steps: its first, and the median of its finite values.
    points: list[tuple[int, float]]
    spikes: list[tuple[int, float]]
    # The steps at which a run of values that are not finite begins.
    not_finite_from: list[int]


def read_inspections(folders: Iterable[Path], problems: list[str]) -> list[Inspection]:
    found = []
    for folder in folders:
        try:
            found.append(read_document(folder / numerics.FILE_NAME, numerics.VERSION, Inspection))
        except (OSError, StepscopeError) as error:
            problems.append(describe(error))
            continue
        for summary in (each for fault in found[-1].faults for each in fault.inputs):
            summary.file = summary.file and str(folder / summary.file)
    return sorted(found, key=lambda each: each.rank)


def most_telling(captures: Sequence[Path], problems: list[str]) -> list[Inspection]:
    """Picks the window of a run that saw the weights spoil, or else the last."""
    looks = filter(None, (sorted(each.glob("rank*_numerics")) for each in reversed(captures)))
    last: list[Inspection] = []
    for folders in islice(looks, _MOST_WINDOWS):
        found = read_inspections(folders, problems)
        phases = {fault.phase for each in found for fault in each.faults}
        if phases != {"earlier"}:
            return found if phases or not last else last
        last = last or found
    return last


def present_name(save: Save) -> str | None:
    """Finds a checkpoint's file, also after it or its folder has been renamed.

    Gives None if it is gone, and the name that it had where that cannot be told from here.
    """
    path = Path(save.path)
    if save.modified_ns is None or not os.path.isdir(path.parent.parent):
        return save.path
    beside = path.parent.glob("*"), path.parent.parent.glob(f"*/{glob.escape(path.name)}")
    for other in chain([path], *beside):
        with suppress(OSError):
            if other.stat().st_mtime_ns == save.modified_ns and other.is_file():
                return str(other)
    return None if os.path.isdir(path.parent) else save.path


def add_line(series: dict[str, list[Array]], line: Line) -> None:
    """Adds rows of steps and values. A step with no reading is left out."""
    for name in SERIES:
        with suppress(KeyError, TypeError, ValueError, OverflowError):
            pairs = [
                pair for pair in zip(line["step"], line[name], strict=True) if None not in pair
            ]
            series.setdefault(name, []).append(np.array(pairs, object).astype(float).reshape(-1, 2))


def curves(series: dict[str, list[Array]], most_points: int) -> dict[str, Curve]:
    joined = {name: np.concatenate(parts) for name, parts in series.items() if parts}
    return {name: _curve(name, rows, most_points) for name, rows in joined.items() if len(rows)}


def _curve(name: str, rows: Array, most_points: int) -> Curve:
    rows = rows[np.argsort(rows[:, 0], kind="stable")]
    is_bad = ~np.isfinite(rows[:, 1])
    begins = rows[is_bad & ~np.concatenate(([False], is_bad[:-1])), 0]
    good = rows[~is_bad]
    stretches = np.array_split(good, min(most_points, len(good))) if len(good) else []
    spikes = _spikes(good) if name in ("loss", "grad_norm") else good[:0]
    return Curve(
        points=[(int(each[0, 0]), float(np.median(each[:, 1]))) for each in stretches],
        spikes=[(int(step), value) for step, value in spikes[-_MOST_MARKS:].tolist()],
        not_finite_from=begins[-_MOST_MARKS:].astype(int).tolist(),
    )


def _spikes(rows: Array) -> Array:
    # Each block of steps is held against the one before it.
    if (count := len(rows) // _BLOCK) == 0:
        return rows[:0]
    blocks = rows[: count * _BLOCK, 1].reshape(count, _BLOCK)
    low, middle, high = np.percentile(blocks, (10, 50, 90), axis=1)
    limits = middle + np.maximum(thresholds.SPIKE * (high - low), np.abs(middle) / 2)
    later = rows[_BLOCK:]
    return np.asarray(later[later[:, 1] > np.repeat(limits, _BLOCK)[: len(later)]])


# For each module: the sizes of its activations, gradients and updates, against their types.


class ModuleValues(Struct):
    """None is what was not seen. Sizes are root mean squares."""

    name: str
    dtype: str | None = None
    activation: Number | None = None
    largest_activation: Number | None = None
    gradient: Number | None = None
    largest_gradient: Number | None = None
    weight_gradient: Number | None = None
    # Of one update, against the weights.
    update: Number | None = None
    # Of the nearest limit of a type: which it is, and by what factor it is away.
    limit: str | None = None
    margin: float | None = None


def module_values(inspection: Inspection) -> list[ModuleValues]:
    rows = {each.name: ModuleValues(each.name) for each in inspection.modules}
    margins = defaultdict[str, list[tuple[float, str]]](list)
    for module in inspection.modules:
        row = rows[module.name]
        if size := module.activations:
            row.dtype, row.activation, row.largest_activation = size.dtype, size.rms, size.most
            margins[row.name] += _margins(size, "activations")
        if size := module.gradients:
            row.gradient, row.largest_gradient = size.rms, size.most
            margins[row.name] += _margins(size, "gradients")
    for each in inspection.parameters:
        name = each.name.rpartition(".")[0] or each.name
        row = rows.setdefault(name, ModuleValues(name, each.dtype))
        # A module's first parameter is its weight.
        if row.update is None and not each.is_frozen:
            row.weight_gradient, row.update = each.gradient_rms, each.update_ratio
            if (ratio := float(each.update_ratio)) > 0 and isfinite(ratio):
                margins[name].append((ratio / each.resolution, "updates are rounded away"))
    for name, found in margins.items():
        rows[name].margin, rows[name].limit = min(found, default=(None, None))
    return list(rows.values())


def _margins(size: Size, what: str) -> list[tuple[float, str]]:
    rms, most = float(size.rms), float(size.most)
    if not isfinite(most):
        return [(0, f"{what} are not finite")]
    if not rms > 0 or not most > 0:
        return []
    return [
        (min(size.type_most / most, 1e300), f"{what} overflow"),
        (min(rms / size.type_least, 1e300), f"{what} underflow"),
    ]
