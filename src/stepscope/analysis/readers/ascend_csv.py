"""Reads Ascend's kernel_details.csv, also as a spreadsheet saves it."""

import csv
import json
import re
from array import array
from pathlib import Path

import numpy as np

from stepscope.analysis.model import vocabulary
from stepscope.analysis.model.ascend import AscendRecords
from stepscope.analysis.model.trace import UNKNOWN, DeviceEvents, Kind, Numbering, Trace
from stepscope.analysis.readers import ascend_kernels
from stepscope.analysis.readers.chrome import exact_time
from stepscope.base.units import counted
from stepscope.errors import StepscopeError

_NEEDED = ("Name", "Start Time(us)", "Duration(us)")
_OPTIONAL = ("Step Id", "Stream ID", "Type", "Accelerator Core", "Input Shapes")


def read(path: Path) -> Trace:
    with open(path, "rb") as raw:
        encoding = json.detect_encoding(raw.read(4))
    with open(path, encoding=encoding, errors="replace", newline="") as file:
        first = next((line for line in file if line.strip() and not line.startswith("sep=")), "")
        delimiter = max(",;\t", key=first.count)
        header = [_folded(name) for name in next(csv.reader([first], delimiter=delimiter), [])]
        if missing := [name for name in _NEEDED if _folded(name) not in header]:
            raise StepscopeError(f'it has no column "{missing[0]}"')
        columns = [_folded(name) for name in (*_NEEDED, *_OPTIONAL)]
        table = _Table(header, [header.index(name) if name in header else -1 for name in columns])
        try:
            for row in csv.reader(file, delimiter=delimiter, skipinitialspace=True):
                if any(map(str.strip, row)):
                    table.add(row)
        except csv.Error as error:
            raise StepscopeError(f"it is damaged ({error})") from None
    trace = table.finish()
    if table.is_cut_short:
        trace.notes.append(f"{path.name} is cut short, so it lacks the later kernels.")
    elif table.damaged:
        trace.notes.append(
            f"{path.name}: {counted(table.damaged, 'damaged row')} had to be left out."
        )
    return trace


def _folded(name: str) -> str:
    return name.lower().replace(" ", "").strip()


class _Table:
    def __init__(self, header: list[str], columns: list[int]) -> None:
        self.damaged = self._short_rows = 0
        # A spreadsheet may drop the empty cells at the end of any row, and a cut only the last's.
        self.is_cut_short = False
        self._header, self._columns, self._records = header, columns, AscendRecords()
        self._names, self._shapes, self._streams = Numbering(), Numbering({"": 0}), Numbering()
        self._steps: dict[int, tuple[int, int]] = {}
        self._rows = array("q")

    def add(self, row: list[str]) -> None:
        self._short_rows += (is_short := len(row) < len(self._header))
        self.is_cut_short = is_short and self._short_rows == 1 and not self.damaged
        if is_short and len(row) <= max(self._columns):
            self.damaged += 1
            return
        cells = (row[column].strip() if column >= 0 else "" for column in self._columns)
        name, began, took, step, stream, kind_name, core, shapes = cells
        if "e+" in began.lower() and len(began) < 17:
            raise StepscopeError(f"a spreadsheet has rounded its start times, as in {began}")
        start, length = (exact_time(text.replace(",", ".")) for text in (began, took))
        if UNKNOWN in (start, length):
            self.damaged += 1
            return
        kind = vocabulary.ascend_kind(name, core.upper())
        if kind is Kind.IGNORED:
            return
        if kind is Kind.COMPUTE:
            named = dict(zip(self._header, row, strict=False))
            ascend_kernels.add(self._records, start, length, named)
        # In graph mode each kernel has a name of its own, so its type is what adds up.
        label = kind_name if kind_name not in ("", "N/A") else name
        label = vocabulary.collective_name(label)
        shape = self._shapes["" if shapes == "N/A" else shapes.strip('"')]
        self._rows.extend(
            (start, start + length, self._names[label, kind], self._streams[stream], shape)
        )
        step = re.sub(r"[.,]0*$", "", step)  # As pandas saves a column with a gap.
        if step.isdecimal() and len(step) < 19:
            first, last = self._steps.get(int(step), (start, start))
            self._steps[int(step)] = min(first, start), max(last, start + length)

    def finish(self) -> Trace:
        if not self._rows:
            raise StepscopeError("it has no kernel with a readable start time and duration")
        rows = np.frombuffer(self._rows, np.int64).reshape(-1, 5)
        columns = rows[np.argsort(rows[:, 0], kind="stable")].T
        unknown = np.full(len(rows), UNKNOWN)
        return Trace(
            names=list(self._names),
            shapes=list(self._shapes),
            device=DeviceEvents(*columns, launch=unknown, launch_end=unknown, caller=unknown),  # type: ignore[misc]
            is_ascend=True,
            ascend=self._records,
            steps=[(number, *times) for number, times in self._steps.items()],
        )


def add_details(trace: Trace, details: Trace) -> None:
    """trace_view.json has the same kernels, but not their shapes or their counters."""
    found = np.searchsorted(details.device.start, trace.device.start - 500)
    found = np.minimum(found, len(details.device) - 1)
    same = np.abs(details.device.start[found] - trace.device.start) <= 500
    trace.device.shape = np.where(same, details.device.shape[found] + len(trace.shapes), 0)
    trace.device.shape[details.device.shape[found] == 0] = 0
    trace.shapes += details.shapes
    known, ours = details.ascend.kernels, trace.device.start[same].tolist()
    pairs = zip(ours, details.device.start[found][same].tolist(), strict=True)
    trace.ascend.kernels = {start: known[theirs] for start, theirs in pairs if theirs in known}
    trace.ascend.cube_mhz = details.ascend.cube_mhz
    trace.notes += details.notes
