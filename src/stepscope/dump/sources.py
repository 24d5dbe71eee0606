"""Finds the dump files, their true names, and names for their tensors that do not collide."""

import csv
import hashlib
import io
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from stepscope.config.text import decode
from stepscope.errors import StepscopeError, describe
from stepscope.store.files import read_snapshot
from stepscope.util.process_pool import map_in_pool, usable_cores

MAPPING = "mapping.csv"
_MAX_MAPPING_BYTES = 100 << 20
# Leaves room for ".output.19999.FRACTAL_DECONV_SP_STRIDE_TRANS.npy" within 255 bytes.
_LONGEST_STEM = 200
_NOT_DUMPS = (".npy", ".csv", ".txt", ".json", ".md", ".log", ".o", ".pb")
_UNSAFE = re.compile(r'[\x00-\x1f\x7f/\\:*?"<>|\ud800-\udfff]|^\.')


class DumpFile(NamedTuple):
    path: Path
    # From mapping.csv, where the file's own is a number.
    name: str
    stem: str
    size: int


def find(paths: Iterable[str | os.PathLike[str]], notes: list[str]) -> list[DumpFile]:
    files: dict[object, tuple[Path, int]] = {}
    for path in (file for given in paths for file in _files(Path(given).absolute())):
        try:
            info = path.stat()
            files.setdefault((info.st_dev, info.st_ino or path, path.name), (path, info.st_size))
        except OSError:
            files[path] = path, 0  # It fails, and is listed, in its turn.
    mappings: dict[Path, dict[str, str]] = {}
    taken: dict[str, int] = {}
    sources = []
    for path, size in sorted(files.values(), key=lambda file: str(file[0])):
        name = path.name
        if "." not in name:
            if path.parent not in mappings:
                mappings[path.parent] = _mapping(path.with_name(MAPPING), notes)
            name = mappings[path.parent].get(name) or name
        sources.append(DumpFile(path, name, _free_stem(name, taken), size))
    return sources


def _files(path: Path) -> Iterator[Path]:
    if not os.path.isdir(path):
        if path.name != MAPPING:
            yield path
        return
    unreadable: list[OSError] = []
    for where, folders, names in os.walk(path, onerror=unreadable.append):
        folders[:] = [name for name in folders if name[0] != "."]
        yield from (Path(where, n) for n in names if n[0] != "." and not n.endswith(_NOT_DUMPS))
    yield from (Path(error.filename) for error in unreadable)


def _mapping(path: Path, notes: list[str]) -> dict[str, str]:
    try:
        content = read_snapshot(path, _MAX_MAPPING_BYTES).content
        if len(content) > _MAX_MAPPING_BYTES:
            raise StepscopeError("it is larger than 100 MiB")
        text = decode(content)
        delimiter = next((mark for mark in ",;\t" if mark in text), ",")
        rows = list(csv.reader(io.StringIO(text, newline=None), delimiter=delimiter))
    except FileNotFoundError:
        return {}
    except (OSError, StepscopeError, csv.Error) as error:
        notes.append(f"{path} is not used, so files keep their numbers: {describe(error)}")
        return {}
    return {row[0].strip(): row[1].strip() for row in rows if len(row) > 1}


def _free_stem(name: str, taken: dict[str, int]) -> str:
    # Letter case does not count, since it does not on every file system.
    op_type, dot, rest = _UNSAFE.sub("_", name).partition(".")
    op_name, second_dot, fields = rest.partition(".")
    head, tail = op_type + dot + op_name.rpartition("_")[2], second_dot + fields
    first = stem = _short(head + tail)
    while stem.casefold() in taken:
        taken[first.casefold()] += 1
        stem = _short(f"{head}~{taken[first.casefold()]}{tail}")
    taken[stem.casefold()] = 1
    return stem


def _short(stem: str) -> str:
    text = stem.encode()
    if len(text) <= _LONGEST_STEM:
        return stem
    digest = hashlib.sha256(text).hexdigest()[:12].encode()
    return b"~".join((text[:120], digest, text[-60:])).decode(errors="ignore")


# Spreads dump files over processes, where that is faster.


T = TypeVar("T")
LARGE_BYTES = 256 << 20
# Less work than this is done before a pool has started. A file costs as much as half a megabyte.
_WORTH_A_POOL, _BYTES_A_FILE = 1 << 30, 1 << 19
_BATCH_BYTES = 16 << 20


def default_jobs() -> int:
    return min(usable_cores(), 8)


def map_files(
    work: Callable[[DumpFile], T], sources: Sequence[DumpFile], jobs: int | None
) -> Iterator[tuple[DumpFile, T | None]]:
    """Yields each source with its result, which is None if its process was killed."""
    small = [source for source in sources if source.size < LARGE_BYTES]
    if jobs is None:
        worth_it = sum(source.size + _BYTES_A_FILE for source in small) > _WORTH_A_POOL
        jobs = default_jobs() if worth_it else 1
    pooled = min(jobs, len(small)) > 1
    if pooled:
        yield from _in_pool(work, small, jobs)
    yield from ((s, work(s)) for s in sources if not pooled or s.size >= LARGE_BYTES)


def _batches(sources: list[DumpFile], jobs: int) -> Iterator[list[DumpFile]]:
    batch, weight = [], 0
    for source in sources:
        batch.append(source)
        weight += source.size + _BYTES_A_FILE
        if weight >= _BATCH_BYTES or len(batch) * jobs >= len(sources):
            yield batch
            batch, weight = [], 0
    if batch:
        yield batch


def _in_pool(
    work: Callable[[DumpFile], T], sources: list[DumpFile], jobs: int
) -> Iterator[tuple[DumpFile, T | None]]:
    batches = list(_batches(sources, jobs))
    for batch, results in zip(
        batches, map_in_pool(partial(_each_of, work), batches, jobs), strict=True
    ):
        yield from zip(batch, results or map_in_pool(work, batch, 1), strict=True)


def _each_of(work: Callable[[DumpFile], T], batch: list[DumpFile]) -> list[T]:
    return list(map(work, batch))
