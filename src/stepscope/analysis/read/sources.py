"""Finds the traces in a file or a folder."""

import os
import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from stepscope.analysis.model.digest import Digest
from stepscope.errors import StepscopeError
from stepscope.store import capture, numerics, samples
from stepscope.store.files import read_document
from stepscope.store.job_facts import StartUp
from stepscope.util.wording import named_ranks

ASCEND_OUTPUT = "ASCEND_PROFILER_OUTPUT"
ASCEND_DATABASE = re.compile(r"ascend_pytorch_profiler.*\.db$")
_TRACE_NAME = re.compile(r"\.json(\.gz)?$|\.sqlite$|^kernel_details.*\.csv$", re.IGNORECASE)
_OUR_NAME = re.compile(r"rank(\d+)(\.pt\.trace\.json|\.digest$|_.*_ascend_pt$)")
_OUR_DIGEST = re.compile(r"rank\d+\.digest")
_OUR_SAMPLES = re.compile(r"rank\d+\.samples")
_NO_TRACES = re.compile(r"\..*|alerts|status|log|steps|stacks|.*_ascend_pt_op_args")


@dataclass
class Sources:
    folder: Path
    # Trace files, Ascend result folders, and digests whose traces are elsewhere.
    sources: list[Path] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # Files of stack samples that have no trace.
    samples: list[Path] = field(default_factory=list)
    # Of a job that has left no record so far.
    glimpse: StartUp | None = None
    # The folders of a window that looked at values.
    inspections: list[Path] = field(default_factory=list)


def find(path: Path) -> Sources:
    if path.is_dir():
        return with_samples_apart(_find_in(path))
    path.stat()
    if path.name == numerics.FILE_NAME:
        return Sources(path.parent, inspections=[path.parent])
    return with_samples_apart(Sources(path, [path]))


def with_samples_apart(found: Sources) -> Sources:
    alone = [source for source in found.sources if source.suffix == samples.SUFFIX]
    looks = [source for source in found.sources if numerics.FOLDER_NAME.fullmatch(source.name)]
    rest = [source for source in found.sources if source not in (*alone, *looks)]
    return Sources(found.folder, rest, found.notes, alone, inspections=looks)


def _find_in(path: Path) -> Sources:
    found = Sources(path, _walk(path))
    captures = {s.parent for s in found.sources if capture.CAPTURE_NAME.fullmatch(s.parent.name)}
    if len(captures) > 1:
        newest = max(captures, key=lambda folder: (folder.stat().st_mtime, folder.name))
        found.sources = [source for source in found.sources if source.parent == newest]
        found.notes.append(f"This is the newest of {len(captures)} captures in {path}.")
        captures = {newest}
    for folder in captures:
        found.folder = folder if all(s.parent == folder for s in found.sources) else path
        found.notes += _absences(folder)
    return found


def _walk(top: Path) -> list[Path]:
    sources, digests, sampled = [], [], []
    for where, folders, files in os.walk(top):
        here = Path(where)
        is_ascends = ASCEND_OUTPUT in (here.name, *folders) or here.name.endswith("_ascend_pt")
        if is_ascends or numerics.FOLDER_NAME.fullmatch(here.name):
            sources.append(here)
            folders.clear()
            continue
        folders[:] = sorted(f for f in folders if not _NO_TRACES.fullmatch(f))
        sources += [
            here / name
            for name in sorted(files)
            if name[0] != "." and (_TRACE_NAME.search(name) or ASCEND_DATABASE.match(name))
        ]
        digests += [here / name for name in sorted(files) if _OUR_DIGEST.fullmatch(name)]
        sampled += [here / name for name in sorted(files) if _OUR_SAMPLES.fullmatch(name)]
    digested = {digest_path(source) for source in sources}
    sources += [digest for digest in digests if digest not in digested]
    return sources + sorted(set(sampled) - set(map(samples_path, sources)))


def digest_path(source: Path) -> Path | None:
    """Returns where a trace's digest is stored. Only a trace in a capture of ours has one."""
    match = _OUR_NAME.match(source.name)
    return None if match is None else source.with_name(f"rank{match[1]}.digest")


def samples_path(source: Path) -> Path:
    """Tells where the samples would be. A trace that a daemon has named has them under its name."""
    digest = digest_path(source)
    return digest.with_suffix(samples.SUFFIX) if digest else Path(f"{source}{samples.SUFFIX}")


def rank_from_name(source: Path) -> int:
    """Takes the rank from the name of a trace that does not state it."""
    if source.is_dir():
        result = source.parent if source.name == ASCEND_OUTPUT else source
        source = next(result.glob("profiler_info_[0-9]*.json"), result)
    match = re.search(r"(?:rank|profiler_info)[-_]?(\d{1,9})", source.name, re.IGNORECASE)
    return int(match[1]) if match else 0


def _absences(folder: Path) -> list[str]:
    with suppress(OSError, StepscopeError):
        path = folder / capture.CAPTURE_MANIFEST
        manifest = read_document(path, capture.VERSION, capture.CaptureManifest)
        # Its writer may have ended before the last rank had saved.
        have_all = len(list(folder.glob("rank*.manifest"))) >= manifest.world_size
        missing = {} if have_all else manifest.missing
        notes = [f"No trace from {_named(ranks)}: {why}." for why, ranks in missing.items()]
        return notes + [
            f"{_named(r).capitalize()}: {why}." for why, r in manifest.late_or_partial.items()
        ]
    return []


def _named(ranks: str) -> str:
    return f"rank {ranks}" if ranks.isdecimal() else f"ranks {ranks}"


_SAME_RUN_NS = 600 * 10**9


def newest_of_each_job(by_source: dict[Path, list[Digest]]) -> tuple[list[Digest], list[str]]:
    """Keeps the traces of each job's newest window.

    Other tools write many into one.

    A job's windows lie in one folder, or in folders that differ only in a number.
    """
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
    return kept, [note + (f" It has no trace of {named_ranks(missing)}." if missing else "")]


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
