"""Finds the runs and captures that may go. A file counts as ours only by a name that we give."""

import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from stepscope.classify import whole_job
from stepscope.classify.health import LONGEST_SUSPENSION_S, is_on_this_host, read_statuses
from stepscope.errors import StepscopeError
from stepscope.store import capture, remote
from stepscope.store.control import DEEPEST, RUN_NAME, ControlFolder, control_folders, files_of_job
from stepscope.store.files import read_document
from stepscope.store.status import GONE, Status

# With no status to say otherwise, something that was written this lately may still be growing.
_FRESH_S = 60.0


@dataclass
class Item:
    kind: str
    path: str
    name: str
    bytes: int
    time: float
    files: list[Path] = field(repr=False)
    is_live: bool = False


def plan(roots: Sequence[Path], older_than_s: float | None, most_bytes: float | None) -> list[Item]:
    """Chooses what to remove.

    The oldest go first. What a live job has counts towards the size, and stays.
    """
    items = sorted(_items(roots), key=lambda item: item.time)
    chosen, left = [], sum(item.bytes for item in items)
    for item in items:
        is_old = older_than_s is not None and time.time() - item.time >= older_than_s
        if not item.is_live and (is_old or (most_bytes is not None and left > most_bytes)):
            chosen.append(item)
            left -= item.bytes
    return chosen


def remove(item: Item) -> None:
    for path in item.files:
        if remote.is_url(url := remote.shown(path)):
            remote.remove(url)
        path.unlink(missing_ok=True)
    if item.kind == "capture" and not remote.is_url(item.path):
        for where, _, _ in os.walk(item.path, topdown=False):
            below = Path(where).relative_to(item.path).parts
            if not below or capture.OUR_FILE.fullmatch(below[0]):
                with suppress(OSError):  # The user has left something in it.
                    os.rmdir(where)


def _items(roots: Sequence[Path]) -> Iterator[Item]:
    folders = (path for root in roots for path in control_folders(root.absolute(), []))
    known: dict[Path, list[Status] | None] = {}

    def statuses_in(path: Path) -> list[Status] | None:
        """Returns None where one cannot be read, since that one's job may be alive."""
        if path not in known:
            statuses, problems = read_statuses(ControlFolder(path))
            is_closed = (path / "status").exists() and not os.access(
                path / "status", os.R_OK | os.X_OK
            )
            known[path] = None if problems or is_closed else statuses
        return known[path]

    for path in dict.fromkeys(folders):
        if (statuses := statuses_in(path)) is not None:
            yield from _runs(ControlFolder(path), statuses)
    for folder in dict.fromkeys(path for root in roots for path in _captures(root.absolute())):
        its = [statuses_in(path) for path in _control_of(folder)]
        everyone = [status for each in known.values() for status in each or ()]
        owners = [status for status in everyone if _has_saved(status, folder.name)]
        if item := _item("capture", folder, folder.name, list(_files_in(folder))):
            is_fresh = not owners and time.time() - item.time < _FRESH_S
            item.is_live = None in its or any(map(_may_live, owners)) or is_fresh
            yield item


def _may_live(status: Status) -> bool:
    # From another host, a job that is suspended looks like one whose node has died.
    is_recent = time.time() - status.updated < LONGEST_SUSPENSION_S
    return status.state not in GONE or (
        status.state == "silent" and (is_recent or is_on_this_host(status))
    )


def _has_saved(status: Status, name: str) -> bool:
    return name.startswith(status.run) or any(each.capture == name for each in status.outcomes)


def _runs(control: ControlFolder, statuses: list[Status]) -> Iterator[Item]:
    jobs = whole_job.by_job(statuses)
    logs = (entry.name for folder in ("steps", "samples") for entry in control.files_in(folder))
    named = {match[0] for name in logs if (match := RUN_NAME.match(name))}
    jobs |= {run: [] for run in named - {status.run for status in statuses}}
    # A container gives each launch the same process name, and so the same log and status file.
    living = [status for status in statuses if _may_live(status)]
    kept = set(files_of_job(control, set(), living, with_statuses=True).values())
    for name, job in jobs.items():
        files = set(files_of_job(control, {name}, job, with_statuses=True).values())
        is_live = any(map(_may_live, job))
        if item := _item("run", control.path, name, sorted(files if is_live else files - kept)):
            item.is_live = is_live or (not job and time.time() - item.time < _FRESH_S)
            yield item


def _captures(root: Path) -> Iterator[Path]:
    for where, folders, _ in os.walk(root):
        if capture.CAPTURE_NAME.fullmatch(os.path.basename(where)):
            yield Path(where)
            folders.clear()
        is_deep = where.count(os.sep) - str(root).count(os.sep) > DEEPEST
        folders[:] = sorted(name for name in folders if name[0] != "." and not is_deep)


def _control_of(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.glob("rank*.manifest"))[:1]:
        with suppress(OSError, StepscopeError):
            yield Path(read_document(path, capture.VERSION, capture.Manifest).control)


def _files_in(folder: Path) -> Iterator[Path]:
    for path in folder.iterdir() if os.access(folder, os.R_OK) else ():
        if capture.OUR_FILE.fullmatch(path.name) and not path.is_symlink():
            inside = (Path(where, name) for where, _, names in os.walk(path) for name in names)
            yield from (each for each in inside if _is_torch_npus(each, path))
            if path.is_file():
                yield path


def _is_torch_npus(path: Path, result: Path) -> bool:
    names = r"\w+\.json" if result.name.endswith("_op_args") else capture.IN_AN_ASCEND_RESULT
    return re.fullmatch(names, str(path.relative_to(result))) is not None


def _item(kind: str, folder: Path, name: str, files: list[Path]) -> Item | None:
    infos = []
    for path in files:
        with suppress(FileNotFoundError):
            infos.append(path.lstat())
    if not infos:
        return None
    total, last = sum(info.st_size for info in infos), max(info.st_mtime for info in infos)
    return Item(kind, remote.shown(folder), name, total, last, files)
