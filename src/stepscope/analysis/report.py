"""The report: every rank's digest, and what they say together."""

import os
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from stepscope.analysis import history, tables
from stepscope.analysis.findings import registry
from stepscope.analysis.findings.caveats import caveats
from stepscope.analysis.findings.rule import Finding
from stepscope.analysis.history import History
from stepscope.analysis.metrics import efficiency, means, windows
from stepscope.analysis.metrics.efficiency import Efficiency, MeanCollective, MeanModule
from stepscope.analysis.metrics.means import MeanOperator
from stepscope.analysis.metrics.stragglers import Straggler
from stepscope.analysis.model.digest import Digest
from stepscope.analysis.pipeline import digests_of
from stepscope.analysis.readers import sources
from stepscope.analysis.readers.json_stream import NotATrace, Progress
from stepscope.errors import StepscopeError, describe
from stepscope.process_pool import map_in_pool

VERSION = 1
_WORTH_A_POOL = 20 << 20


class Report(Struct):
    version: int
    path: str
    findings: list[Finding]
    step_us: float
    phases_us: dict[str, float]
    straggler: Straggler | None
    operators: list[MeanOperator]
    kernels: list[MeanOperator]
    # Where a figure may mislead, and the files that could not be read.
    notes: list[str]
    problems: list[str]
    ranks: list[Digest]
    # From the step log of the run, where that can be found.
    history: History | None
    modules: list[MeanModule] = []
    # None where the trace has no shapes to count FLOPs from.
    efficiency: Efficiency | None = None
    collectives: list[MeanCollective] = []

    def to_dict(self) -> dict[str, Any]:
        """What `stepscope report --json` prints."""
        document: dict[str, Any] = msgspec.to_builtins(self)
        for rank in document["ranks"]:
            del rank["version"], rank["flame"], rank["measured"], rank["recorded_ns"]
            if rank["sampled"] is not None:
                del rank["sampled"]["flame"], rank["sampled"]["causes"]
        return document

    def tables(self) -> dict[str, list[dict[str, Any]]]:
        """Flat rows, by the name of the table. `pandas.DataFrame(rows)` takes each."""
        return tables.flatten(self.ranks, self.findings)


def analyse(
    path: str | os.PathLike[str],
    *,
    processes: int = 1,
    on_progress: Callable[[float, str], None] = lambda share, name: None,
    peak_tflops: float | None = None,
) -> Report:
    """Report on a capture, or on any file or folder of Kineto traces or Ascend results."""
    return analyse_found(sources.find(Path(path)), processes, on_progress, peak_tflops)


def analyse_found(
    found: sources.Found,
    processes: int,
    on_progress: Callable[[float, str], None],
    peak_tflops: float | None = None,
) -> Report:
    by_source, problems = {}, []
    outcomes = _digest_all(found.sources, processes, on_progress)
    for source, outcome in zip(found.sources, outcomes, strict=True):
        if isinstance(outcome, list):
            by_source[source] = outcome
        elif not isinstance(outcome, NotATrace) or source == found.folder or "trace" in source.name:
            problems.append(f"{source}: {describe(outcome)}.")
    digests, chosen = windows.newest_of_each_job(by_source)
    if problems and not digests:
        raise StepscopeError(" ".join(problems[:5]))
    past = history.find(found.folder)
    if not digests and past is None:
        raise StepscopeError(f"{found.folder} holds no Kineto trace, Ascend result or step log.")
    digests.sort(key=lambda digest: digest.rank)
    straggler, phases = means.straggler(digests), means.mean_phases(digests)
    if not digests and past is not None:
        straggler = past.straggler
    mixed = len({(digest.rank, digest.device_id) for digest in digests}) < len(digests)
    return Report(
        version=VERSION,
        path=_valid(str(found.folder)),
        findings=registry.find(digests, straggler),
        step_us=round(sum(phases.values()), 3),
        phases_us=phases,
        straggler=straggler,
        operators=means.mean_operators(digests, lambda digest: digest.operators),
        kernels=means.mean_operators(digests, lambda digest: digest.kernels),
        notes=[
            *map(_valid, [*found.notes, *chosen, *_several_devices(digests)]),
            *["Several traces have the same rank, so ranks are not compared."] * mixed,
            *map(_valid, caveats(digests) if digests else []),
        ],
        problems=list(map(_valid, problems)),
        ranks=digests,
        history=past,
        modules=efficiency.mean_modules(digests),
        efficiency=efficiency.of_a_step(digests, peak_tflops),
        collectives=efficiency.mean_collectives(digests),
    )


def _several_devices(digests: list[Digest]) -> list[str]:
    counts = Counter(digest.source for digest in digests if digest.device_id is not None)
    return [
        f"{source} holds {count} devices. Each has figures of its own, and the step is their mean."
        for source, count in counts.items()
        if count > 1
    ]


def _valid(text: str) -> str:
    """A file's name need not be Unicode."""
    return text.encode(errors="replace").decode()


def _digest_all(
    paths: list[Path], processes: int, on_progress: Callable[[float, str], None]
) -> Iterator[list[Digest] | Exception]:
    def tell(index: int, share: float) -> None:
        on_progress((index + share) / len(paths), paths[index].name)

    unread = [p for p in paths if not ((stored := sources.digest_path(p)) and stored.exists())]
    if min(processes, len(unread)) < 2 or sum(map(_weight, unread)) < _WORTH_A_POOL:
        yield from (_try(path, partial(tell, index)) for index, path in enumerate(paths))
        return
    killed = StepscopeError("the process that read it was killed, perhaps for memory")
    for index, outcome in enumerate(map_in_pool(_try, paths, min(processes, len(unread)))):
        tell(index, 1)
        yield outcome or killed


def _weight(path: Path) -> int:
    if not path.is_file():
        return _WORTH_A_POOL
    return path.stat().st_size * (15 if path.suffix == ".gz" else 1)


def _try(source: Path, on_progress: Progress = lambda share: None) -> list[Digest] | Exception:
    try:
        return digests_of(source, on_progress)
    except (OSError, StepscopeError) as error:
        return error
    except MemoryError:
        return StepscopeError("there is too little memory to read it. Try --jobs 1, or fewer steps")
