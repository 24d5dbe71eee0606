"""Allocator snapshots, for the terminal."""

from stepscope.analysis.trouble.snapshots import Snapshot
from stepscope.base.stderr import printable
from stepscope.base.units import shortened, size
from stepscope.report.text import left_out, table


def snapshot_headline(snapshot: Snapshot) -> str:
    peak = "peaked at" if snapshot.has_history else "has no history, and holds"
    return (
        f"Device {snapshot.device} of {snapshot.source} {peak} {size(snapshot.peak_bytes)}. At the "
        f"end, {size(snapshot.unused_bytes)} of {size(snapshot.reserved_bytes)} are reserved but "
        f"unused, in blocks of at most {size(snapshot.largest_free_bytes)}."
    )


def snapshot_rows(snapshot: Snapshot) -> list[tuple[str, int]]:
    return [
        (" < ".join(map(str, each.where)) or "(no stack on record)", each.bytes)
        for each in snapshot.peak_by_stack
    ]


def snapshot_text(snapshot: Snapshot, top: int) -> str:
    rows = [
        (size(count), f"{count / (snapshot.peak_bytes or 1):.0%}", shortened(stack, 130))
        for stack, count in snapshot_rows(snapshot)
    ]
    lines = [
        printable(snapshot_headline(snapshot)),
        table(("At the peak", "", "allocated by"), rows[:top], left=(2,)),
    ]
    return "\n".join([*lines, *left_out(len(rows), top, "smaller ones")])
