"""Of the traces in a folder, those of one window. Other tools write many into one."""

import re
from collections import defaultdict
from pathlib import Path

from stepscope.analysis.model.digest import Digest
from stepscope.store.ranks import named_ranks

_SAME_RUN_NS = 600 * 10**9


def newest_of_each_job(by_source: dict[Path, list[Digest]]) -> tuple[list[Digest], list[str]]:
    """A job's windows lie in one folder, or in folders that differ only in a number."""
    jobs: dict[str, list[Digest]] = defaultdict(list)
    for source, digests in by_source.items():
        jobs[re.sub(r"\d+", "", str(source.parent))] += digests
    chosen = list(map(_newest, jobs.values()))
    return [d for kept, _ in chosen for d in kept], [note for _, notes in chosen for note in notes]


def _newest(digests: list[Digest]) -> tuple[list[Digest], list[str]]:
    """Adds a note if there were others. Traces of one rank that overlap in time are one window."""
    by_rank = defaultdict(list)
    for digest in digests:
        if digest.recorded_ns is None:
            return digests, []
        by_rank[digest.rank].append(digest)
    windows = {rank: _in_windows(own) for rank, own in by_rank.items()}
    if (count := max(map(len, windows.values()), default=0)) < 2:
        return digests, []
    latest = max(digests, key=_span)
    kept, missing = [], []
    for rank, own in windows.items():
        # Clocks differ between nodes, so steps count for more.
        recent = [w for w in own if _span(latest)[0] - _span(w[0])[1] < _SAME_RUN_NS]
        same = [window for window in recent if _steps(window[0]) & _steps(latest)]
        kept += same[-1] if same else []
        missing += [] if same else [rank]
    note = f"This is the newest of {count} windows in the folder, with {latest.source}."
    return kept, [note + f" It has no trace of {named_ranks(missing)}." * bool(missing)]


def _in_windows(digests: list[Digest]) -> list[list[Digest]]:
    windows: list[list[Digest]] = []
    for digest in sorted(digests, key=_span):
        if not windows or _span(digest)[0] >= max(_span(each)[1] for each in windows[-1]):
            windows.append([])
        windows[-1].append(digest)
    return windows


def _span(digest: Digest) -> tuple[int, int]:
    return digest.recorded_ns or (0, 0)


def _steps(digest: Digest) -> set[int | None]:
    return {step.step for step in digest.steps}
