"""Where each rank's timeline is, and which of its steps is a typical one."""

from collections.abc import Mapping
from pathlib import Path

from msgspec import Struct

from stepscope.analysis.model.digest import Digest
from stepscope.analysis.readers.sources import ASCEND_OUTPUT


class TraceFile(Struct):
    rank: int
    path: str
    # The same for all ranks that have it. None where the trace marks no steps.
    typical_step: int | None
    # How far its host's clock is ahead of the others', going by their collectives.
    clock_offset_ns: int = 0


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


def on_one_step(
    files: list[TraceFile], digests: list[Digest], step: int | None, offsets_ns: Mapping[int, int]
) -> list[TraceFile]:
    """With no `step`, it is the first rank's typical one."""
    step = files[0].typical_step if files and step is None else step
    have_it = {d.rank for d in digests if any(each.step == step for each in d.steps)}
    return [
        TraceFile(
            f.rank, f.path, step if f.rank in have_it else f.typical_step, offsets_ns.get(f.rank, 0)
        )
        for f in files
    ]
