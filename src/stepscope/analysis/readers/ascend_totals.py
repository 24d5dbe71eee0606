"""Reads step_trace_time.csv, for a result that has nothing finer."""

import csv
from pathlib import Path

import numpy as np

from stepscope.analysis.model.trace import UNKNOWN, DeviceEvents, Kind, Trace
from stepscope.errors import StepscopeError

_NAMES = [
    ("all kernels", Kind.COMPUTE),
    # The vendor counts the time in a pipeline's receives as its bubble.
    ("hcom_receive", Kind.COMMUNICATION),
    ("all other communication", Kind.COMMUNICATION),
]


def read(path: Path) -> Trace:
    """Lays each step's totals end to end, so their order and their times mean nothing."""
    rows, steps, at = [], [], 0
    with open(path, encoding="utf-8-sig", newline="") as file:
        for index, row in enumerate(csv.DictReader(file)):
            computing, exposed, bubble, free = (
                max(round(1000 * float(row[name])), 0)
                for name in ("Computing", "Communication(Not Overlapped)", "Bubble", "Free")
            )
            began, bubble = at, min(bubble, exposed)
            for name, length in enumerate((computing, bubble, exposed - bubble)):
                rows += [(at, at + length, name, 0, 0)] * (length > 0)
                at += length
            at += free
            steps.append((int(float(row["Step"] or index)), began, at))
    if not rows:
        raise StepscopeError("it has no step with any work")
    unknown = np.full(len(rows), UNKNOWN)
    device = DeviceEvents(*(*np.array(rows, np.int64).T, unknown, unknown, unknown))
    trace = Trace(list(_NAMES), [""], device=device, is_ascend=True, steps=steps)
    trace.has_only_totals = True
    trace.notes.append(f"Only the totals of {path.name} are known, and no kernel or call.")
    return trace
