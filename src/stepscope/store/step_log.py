"""The step log: lines of JSON, each whole by itself, in `DIR/steps/<run>-<writer>.jsonl`."""

import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypedDict

import msgspec
import numpy as np
from numpy.typing import NDArray

from stepscope.errors import StepscopeError
from stepscope.store import older
from stepscope.store.control import ControlFolder
from stepscope.store.numerics import SERIES
from stepscope.store.step_sources import DEVICE_COLUMNS as DEVICE_COLUMNS
from stepscope.store.step_sources import DEVICE_PHASES as DEVICE_PHASES

VERSION = 1
FOLDER = "steps"
# What a line of the kind "steps" has a list of.
COLUMNS = (
    "step",
    "wall_us",
    "data_us",
    "forward_us",
    "backward_us",
    "optimizer_us",
    "gc_us",
    "cpu_us",
    "backward_cpu_us",
    "loop_us",
    "profiled",
)
TIMES = COLUMNS[1:-1]
_OWN_WORK = ("data_us", "loop_us", "forward_us", "backward_cpu_us", "optimizer_us")
# A step with the device's times, or with -1 for each. With them, its wall time is the device's.
PACED_COLUMNS = (*COLUMNS, *(f"device_{name}" for name in DEVICE_COLUMNS[1:]))
PROFILED = COLUMNS.index("profiled")
Line = dict[str, Any]
# `status`, `top` and the report all give the pace of this many last steps.
RECENT = 40
# Short steps are timed on the device only now and then. This many stand for those of that long.
FEWEST_TIMED, TIMED_STAND_FOR_S = 10, 60.0
_BLOCK = 32
_PIECE = 64 << 10
# A long step takes this many times as long as those around it.
LONG = 1.5


class SampledStack(TypedDict):
    """A stack, and the share of a slow step's samples that found it."""

    share: float
    frames: list[str]


def with_device_times(steps: NDArray[Any], device_rows: NDArray[Any]) -> NDArray[np.int64]:
    """Joins rows with COLUMNS and rows with DEVICE_COLUMNS into rows with PACED_COLUMNS."""
    paced = np.full((len(steps), len(PACED_COLUMNS)), -1, np.int64)
    paced[:, : len(COLUMNS)] = steps
    _, ours, theirs = np.intersect1d(steps[:, 0], device_rows[:, 0], return_indices=True)
    paced[ours, len(COLUMNS) :] = device_rows[theirs, 1:]
    paced[ours, 1] = device_rows[theirs, 1 : 1 + len(DEVICE_PHASES)].sum(axis=1)
    if len(ours) and 2 * np.median(steps[ours, 1]) < np.median(paced[ours, 1]):
        # The host runs ahead, so its waits fall unevenly among the steps that were left out.
        gaps = np.flatnonzero(np.diff(ours := np.sort(ours)) > 1)
        for gap in gaps.tolist():
            if not (left_out := paced[ours[gap] + 1 : ours[gap + 1]])[:, PROFILED].any():
                _spread_like(left_out[:, 1], paced[ours[max(gap + 1 - RECENT, 0) : gap + 1], 1])
    return paced


def _spread_like(walls_us: NDArray[Any], timed_us: NDArray[Any]) -> None:
    """Evens the steps out, but keeps as many long ones as the steps that were timed had."""
    is_long, whole_us = timed_us > LONG * np.median(timed_us), walls_us.sum()
    longest = np.argsort(-walls_us)[: round(len(walls_us) * is_long.mean())]
    mean_us, usual_us = walls_us.mean(), timed_us[~is_long].mean()
    each_us = max(mean_us * usual_us / timed_us.mean(), min(mean_us, usual_us))
    walls_us[:] = each_us if len(longest) else mean_us
    walls_us[longest] += (whole_us - walls_us.sum()) // max(len(longest), 1)


def are_timed(paced: NDArray[Any]) -> NDArray[np.bool_]:
    return np.asarray(paced[:, len(COLUMNS)] >= 0 if paced.shape[1] > len(COLUMNS) else False)


def own_work_us(paced: NDArray[Any]) -> NDArray[Any]:
    """Returns each step's own work.

    In backward a rank also waits. On the host its CPU time counts there, on a device nothing.
    """
    on_the_host = paced[:, [COLUMNS.index(name) for name in _OWN_WORK]].sum(axis=1)
    if not (timed := are_timed(paced)).any():
        return np.asarray(on_the_host)
    backward_us = paced[:, PACED_COLUMNS.index("device_backward_us")]
    return np.asarray(np.where(timed, paced[:, 1] - backward_us, on_the_host))


def medians(paced: NDArray[Any], timed: NDArray[Any]) -> dict[str, int]:
    """Returns the medians of the typical steps, by column.

    `timed` has the last that were timed on the device.
    """
    typical = paced[are_typical(paced[:, PROFILED].tolist())]
    if 2 * (are := are_timed(typical)).sum() > len(typical):
        typical = timed = typical[are]
    found = dict(zip(COLUMNS, np.median(typical, axis=0).astype(int).tolist(), strict=False))
    del found["step"], found["profiled"]
    if len(timed) >= min(FEWEST_TIMED, len(typical)):
        middle = np.median(timed[:, len(COLUMNS) :], axis=0).astype(int).tolist()
        found |= zip(PACED_COLUMNS[len(COLUMNS) :], middle, strict=True)
        busy_us = sum(found[f"device_{phase}_busy_us"] for phase in DEVICE_PHASES)
        found["device_busy_us"] = min(busy_us, found["wall_us"])
        found["device_idle_us"] = found["wall_us"] - found["device_busy_us"]
    return found


def waiting(median: Mapping[str, int], share: float) -> dict[str, int]:
    """Returns the part of `forward_us` and `loop_us` that goes to waiting for other
    ranks, if any.
    """
    return {"waiting_us": int(share * (median["forward_us"] + median["loop_us"]))} if share else {}


def are_typical(profiled: Sequence[int]) -> list[bool]:
    """Marks the steps outside our windows, or all where too few of those are left for a median."""
    has_enough = 4 * sum(map(bool, profiled)) <= 3 * len(profiled)
    return [not (is_ours and has_enough) for is_ours in profiled]


def median_and_p95(walls_us: Sequence[int]) -> tuple[int, int]:
    ordered = sorted(walls_us)
    return ordered[len(ordered) // 2], ordered[math.ceil(0.95 * len(ordered)) - 1]


def are_long(walls_us: NDArray[Any]) -> NDArray[np.bool_]:
    """Whether each step takes half as long again as the steps on both sides of it usually do."""
    if (count := len(walls_us)) == 0:
        return np.zeros(0, bool)
    size = min(_BLOCK, count)
    starts = np.minimum(np.arange(0, count, size), count - size)
    # Below the median, so that it holds with every second step long.
    usual = np.sort(walls_us[starts[:, None] + np.arange(size)])[:, (size - 1) * 2 // 5]
    padded = np.concatenate((usual[:1], usual, usual[-1:]))
    around = np.maximum(usual, np.maximum(padded[:-2], padded[2:]))
    return np.asarray(walls_us > LONG * np.repeat(around, size)[:count])


def encode(line: Line) -> bytes:
    # The newline comes first, so that a line torn by a kill spoils no other.
    return b"\n" + json.dumps({"version": VERSION, **line}, separators=(",", ":")).encode()


class StepLogReader:
    """Each call of `new_lines` goes on where the last one ended, also across a rotation."""

    def __init__(self, control: ControlFolder, run: str) -> None:
        self._control, self._run = control, run
        self._offsets: dict[tuple[int, bytes], int] = {}

    def new_lines(self) -> Iterator[Line]:
        for path in self._paths():
            with suppress(FileNotFoundError), open(path, "rb") as file:
                key = os.fstat(file.fileno()).st_ino, file.read(100)
                offset = file.seek(self._offsets.get(key, 0))
                for text in file:
                    offset += len(text)
                    # One that cannot be read may be the last, and not all written yet.
                    if (line := _decode(text, path)) is not None:
                        self._offsets[key] = offset
                        yield from [line] if line else ()

    def size(self) -> int:
        with suppress(FileNotFoundError):
            return sum(path.stat().st_size for path in self._paths())
        return 0

    def some_lines(self, share: float) -> Iterator[Line]:
        """Yields about that share of each file, in evenly spread pieces of which the last is its
        end.
        """
        for path in self._paths():
            with suppress(FileNotFoundError), open(path, "rb") as file:
                size = os.fstat(file.fileno()).st_size
                for start in range(size - _PIECE, -_PIECE, -int(_PIECE / share))[::-1]:
                    file.seek(max(start, 0))
                    texts = (file.read(_PIECE + min(start, 0)) + file.readline()).split(b"\n")
                    yield from filter(None, (_decode(text, path) for text in texts))

    def _paths(self) -> list[Path]:
        ours = (e for e in self._control.files_in(FOLDER) if e.name.startswith(f"{self._run}-"))
        logs = sorted(entry.path for entry in ours)
        return [Path(log) for end in (".jsonl.1", ".jsonl") for log in logs if log.endswith(end)]


def _decode(text: bytes, path: Path) -> Line | None:
    """Parses a line. Returns None if it is not ours, and an empty one if it lacks something."""
    try:
        # msgspec is faster, but refuses the escapes of a path that is not Unicode.
        line = json.loads(text) if b"\\ud" in text else msgspec.json.decode(text)
        too_new = line["version"] > VERSION
        older.upgrade_step_line(line, DEVICE_COLUMNS)
        whole = _is_whole(line)
    except (ValueError, KeyError, TypeError, RecursionError):
        return None
    if too_new:
        raise StepscopeError(f"{path} has a newer format. Upgrade stepscope.")
    return line if whole else {}


def _is_whole(line: Line) -> bool:
    if line["version"] > VERSION or not isinstance(line["rank"], int):
        return False
    if columns := {"steps": COLUMNS, "device_steps": DEVICE_COLUMNS}.get(line["kind"]):
        return len({len(line[column]) for column in columns}) == 1 and len(line["step"]) > 0
    if line["kind"] == "values":
        return len({len(line[column]) for column in ("step", *SERIES) if column in line}) == 1
    return isinstance(line["step"], int) and isinstance(line["message"], str)
