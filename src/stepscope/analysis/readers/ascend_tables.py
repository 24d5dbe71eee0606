"""Ascend's tables of memory and of communication."""

import csv
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from stepscope.analysis.model import vocabulary
from stepscope.analysis.model.digest import Collective
from stepscope.analysis.model.trace import Allocations, nanoseconds
from stepscope.errors import StepscopeError

# "SDMA" is the sum of those within a node.
LINKS = ("RDMA", "HCCS", "PCIE", "SIO")


def allocations(rows: Iterable[tuple[Any, ...]]) -> Allocations:
    """Each row has a name, bytes, time and total at allocation and at release, and the device."""
    events = []
    for number, (name, size, made, then, freed, left, device) in enumerate(rows):
        if not name.startswith("cann::"):  # CANN's own pool has totals of its own.
            for time, change, total in ((made, size, then), (freed, -size, left)):
                if time is not None and total is not None:
                    events.append((int(time), int(change), number, int(total), int(device)))
    return Allocations(*np.array(sorted(events), np.int64).reshape(-1, 5).T)


def read_memory(path: Path) -> Allocations:
    def number(row: dict[str, str], column: str, unit: int) -> int | None:
        return round(float(row[column]) * unit) if row[column].strip() else None

    def rows(table: Iterable[dict[str, str]]) -> Iterator[tuple[Any, ...]]:
        for row in table:
            times = [row[f"{when} Time(us)"].strip() for when in ("Allocation", "Release")]
            made, freed = (nanoseconds(time) if time else None for time in times)
            then = number(row, "Allocation Total Allocated(MB)", 2**20)
            left = number(row, "Release Total Allocated(MB)", 2**20)
            device = row["Device Type"].partition(":")[2] or -1
            yield row["Name"], number(row, "Size(KB)", 1024), made, then, freed, left, device

    try:
        with open(path, encoding="utf-8-sig", errors="replace", newline="") as file:
            return allocations(rows(csv.DictReader(file, restval="")))
    except (csv.Error, KeyError, TypeError, ValueError, OverflowError) as error:
        raise StepscopeError(f"it is damaged, or of an unknown layout ({error})") from None


def collectives(rows: Iterable[tuple[str, float, float, float]]) -> list[Collective]:
    """Each row has a name, its whole time and its transit in ms, and the MB that it moved."""
    sums: dict[str, list[float]] = defaultdict(lambda: [0, 0, 0, 0])
    for name, elapsed, transit, megabytes in rows:
        if name.startswith("hcom_"):
            figures = (1, 1e6 * megabytes, 1e3 * (elapsed - transit), 1e3 * transit)
            kind = vocabulary.collective_name(name)
            sums[kind] = [old + more for old, more in zip(sums[kind], figures, strict=True)]
    return [
        Collective(name, int(calls), round(size), round(wait, 3), round(transfer, 3))
        for name, (calls, size, wait, transfer) in sums.items()
    ]


def read_communication(path: Path) -> list[Collective]:
    def rows(steps: dict[str, Any]) -> Iterator[tuple[str, float, float, float]]:
        for groups in steps.values():
            for name, call in (groups.get("p2p", {}) | groups.get("collective", {})).items():
                if name.startswith("hcom_"):
                    times, links = (call[f"Communication {k} Info"] for k in ("Time", "Bandwidth"))
                    moved = sum(links[link]["Transit Size(MB)"] for link in links.keys() & LINKS)
                    yield name, times["Elapse Time(ms)"], times["Transit Time(ms)"], moved

    try:
        return collectives(rows(json.loads(path.read_bytes())))
    except (AttributeError, KeyError, TypeError, ValueError, OverflowError) as error:
        raise StepscopeError(f"it is damaged, or of an unknown layout ({error})") from None
