"""Finds the files that a report points to: each rank's timeline, and the user's source."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from msgspec import Struct

from stepscope import classify
from stepscope.analysis.evidence import Evidence
from stepscope.analysis.model.digest import Digest
from stepscope.analysis.read.sources import ASCEND_OUTPUT
from stepscope.classify import Place, Stack
from stepscope.store.samples import Frame
from stepscope.util.stderr import as_unicode

# Where each rank's timeline is, and which of its steps is a typical one.


class TraceFile(Struct):
    rank: int
    path: str
    # The same for all ranks that have it. None where the trace marks no steps.
    typical_step: int | None
    # How far its host's clock is ahead of the others', going by their collectives.
    clock_offset_ns: int = 0


def trace_files(by_source: Mapping[Path, list[Digest]], chosen: list[Digest]) -> list[TraceFile]:
    found, wanted = [], set(map(id, chosen))
    for source, digests in by_source.items():
        views = (source, source / "trace_view.json", source / ASCEND_OUTPUT / "trace_view.json")
        path = next((p for p in views if p.name.endswith((".json", ".gz")) and p.is_file()), None)
        if path is not None and digests and id(digests[0]) in wanted:
            steps = sorted(digests[0].steps, key=lambda step: step.duration_us)
            text = as_unicode(str(path.absolute()))
            found.append(TraceFile(digests[0].rank, text, steps[(len(steps) - 1) // 2].step))
    return sorted(found, key=lambda trace: trace.rank)


def on_one_step(
    files: list[TraceFile], digests: list[Digest], step: int | None, offsets_ns: Mapping[int, int]
) -> list[TraceFile]:
    """Points every rank's trace at one step. With no `step`, it is the first rank's typical one."""
    step = files[0].typical_step if files and step is None else step
    have_it = {d.rank for d in digests if any(each.step == step for each in d.steps)}
    return [
        TraceFile(
            f.rank, f.path, step if f.rank in have_it else f.typical_step, offsets_ns.get(f.rank, 0)
        )
        for f in files
    ]


# Finds the files behind the findings' places, which name them only from their package on.


_MOST_RANKS, _MOST_FUNCTIONS = 8, 60


def source_files(evidence: Evidence, wanted: Sequence[Place]) -> dict[str, str]:
    """Finds the file of each place, keyed by the place as text."""
    frames = classify.with_modules(set(_frames(evidence)) if wanted else ())
    places = ((classify.place(frame), frame.file) for frame in frames)
    files = {(place.file, place.function): file for place, file in places}
    return {
        str(place): files[place.file, place.function]
        for place in wanted
        if (place.file, place.function) in files
    }


def hot_places(evidence: Evidence) -> list[Place]:
    """Gives the user's functions that have most samples, each at its most sampled line."""
    by_stack, by_frame = Counter[Stack](), Counter[Frame]()
    for profile in [*evidence.samples, *(each.profile for each in evidence.timelines)][
        :_MOST_RANKS
    ]:
        for sample in (*profile.samples, *profile.workers):
            by_stack[sample.stack] += round(sample.us)
    for stack, us in by_stack.items():
        by_frame.update(dict.fromkeys(stack, us))
    places: dict[classify.Function, Place] = {}
    for frame, _ in by_frame.most_common():
        if classify.origin(frame) is classify.Origin.USER and len(places) < _MOST_FUNCTIONS:
            places.setdefault(classify.function_of(frame), classify.place(frame))
    return list(places.values())


def _frames(evidence: Evidence) -> Iterator[Frame]:
    for timeline in evidence.timelines:
        yield from (frame for stack in timeline.log.stacks.values() for frame in stack[-1:])
    for stored in (each.stored for each in evidence.samples):
        yield from (frame for process in (stored.job, *stored.workers) for frame in process.frames)
    for state in (state for each in evidence.standstills for state in each.ranks.values()):
        yield from (*state.frames, *(frame for each in state.workers for frame in each.frames))
    for status in (each.status for each in (evidence.endings.failed if evidence.endings else ())):
        yield from (*status.stack, *(status.crash.frames if status.crash else ()))
    for member in evidence.roles.members if evidence.roles else ():
        yield from (frame for stack in {look.stack for look in member.looks} for frame in stack)
        yield from member.status.crash.frames if member.status.crash else ()
    for each in evidence.inspections:
        yield from (frame for fault in each.faults for frame in fault.stack)
        yield from (frame for p in each.parameters for frame in (*p.cut_at, *p.made_at))
    for holders in evidence.holders.values():
        yield from (frame for holder in holders.holders for frame in holder.lines)
