"""Where each rank's timeline is, and which of its steps is a typical one."""

from collections.abc import Mapping
from pathlib import Path

from msgspec import Struct

from stepscope.analysis.model.digest import Digest
from stepscope.analysis.readers.sources import ASCEND_OUTPUT


class TraceFile(Struct):
    rank: int
    path: str
    # The one of median length. None where the trace marks no steps.
    typical_step: int | None


def of(by_source: Mapping[Path, list[Digest]], chosen: list[Digest]) -> list[TraceFile]:
    found, wanted = [], set(map(id, chosen))
    for source, digests in by_source.items():
        views = (source, source / "trace_view.json", source / ASCEND_OUTPUT / "trace_view.json")
        path = next((p for p in views if p.name.endswith((".json", ".gz")) and p.is_file()), None)
        if path is not None and digests and id(digests[0]) in wanted:
            steps = sorted(digests[0].steps, key=lambda step: step.duration_us)
            text = str(path.absolute()).encode(errors="replace").decode()
            found.append(TraceFile(digests[0].rank, text, steps[(len(steps) - 1) // 2].step))
    return sorted(found, key=lambda trace: trace.rank)
