"""What a DataLoader worker tells of itself: its samples, its heap, and the item that failed."""

import json
import os
import shutil
import sys
from contextlib import ExitStack
from pathlib import Path
from time import monotonic
from traceback import walk_tb
from types import FrameType
from typing import Any

from stepscope.job.sampling import heap_scan
from stepscope.job.sampling.heap_scan import attributes_of, variables_of
from stepscope.job.sampling.sampler import Sampler
from stepscope.procfs.memory import worker_pids
from stepscope.protocol.notes import heap_scan_folder, request_folder, workers_folder
from stepscope.store import samples
from stepscope.store.files import encode_document, make_private, write_atomically
from stepscope.store.samples import Frame, Process
from stepscope.store.trouble import FailedFetch, Holder
from stepscope.util.signal_errors import ignoring

# A window's request for samples of the DataLoader workers, and a worker's own answer to it.


def sample_into(folder: str, ident: int, native_id: int) -> None:
    """Samples a worker that the monitor cannot read, from inside it, until the folder is gone."""
    sampler = Sampler(ident, native_id, samples.JOURNAL_PERIOD_S)
    with ExitStack() as undo, ignoring(FileNotFoundError):
        sampler.run(undo, samples.Journal(folder, sampler.process).write)


class SampleRequest:
    """In the parent. Its workers are sampled while one is open, and a new one closes the last."""

    _last: "SampleRequest | None" = None

    def __init__(self) -> None:
        self._folder = Path(request_folder(os.getpid()))
        self.problems: list[str] = []

    def open(self) -> None:
        if SampleRequest._last is not None and SampleRequest._last._folder == self._folder:
            SampleRequest._last.close()
        SampleRequest._last = self
        make_private(self._folder, self._folder.parent)

    def close(self) -> list[Process]:
        if SampleRequest._last is not self:
            return []
        SampleRequest._last = None
        taken = self._folder.with_suffix(".taken")
        try:
            self._folder.rename(taken)
            self.problems += [path.read_text() for path in taken.glob("*.failed")]
            return samples.read_journals(taken)
        except FileNotFoundError:
            return []
        finally:
            shutil.rmtree(taken, ignore_errors=True)


# The heap scan of a DataLoader worker, which it makes between batches while a folder exists.


_APART_S, _ANSWER_WITHIN_S = 0.5, 3.0
_first: tuple[heap_scan.HeapScan, float] | None = None


def answer_heap_scan(folder: str) -> None:
    """Scans a worker's heap, on the thread that fetches."""
    global _first
    path = Path(folder, f"{os.getpid()}.json")
    if path.exists():
        return
    if _first is None:
        _first = heap_scan.take(), monotonic()
    elif monotonic() - _first[1] >= _APART_S:
        (before, _), _first = _first, None
        holders = heap_scan.grown(before, heap_scan.take(earlier=before), in_worker=True)
        write_atomically(path, encode_document(holders))


class HeapScanRequest:
    """In the parent."""

    def __init__(self) -> None:
        self._folder: Path | None = None
        self._until = 0.0

    def open(self) -> None:
        if worker_pids():
            folder = Path(heap_scan_folder(os.getpid()))
            self._folder, self._until = (
                make_private(folder, folder.parent),
                monotonic() + _ANSWER_WITHIN_S,
            )

    @property
    def is_open(self) -> bool:
        return self._folder is not None

    def may_yet_answer(self) -> bool:
        waiting = self._folder is not None and not any(self._folder.glob("*.json"))
        return waiting and monotonic() < self._until

    def close(self) -> list[Holder] | None:
        """Ends the request, and returns what grows in the workers, or None if none has answered.

        Workers are alike, so one speaks for all.
        """
        folder, self._folder = self._folder, None
        holders: list[Holder] | None = None
        if folder is not None:
            for path in folder.glob("*.json"):
                with ignoring(OSError, ValueError):
                    holders = holders or list(map(_holder, json.loads(path.read_bytes())))
            shutil.rmtree(folder, ignore_errors=True)
        return holders


def _holder(fields: dict[str, Any]) -> Holder:
    lines = [Frame(*line) for line in fields.pop("lines")]
    return Holder(lines=lines, **fields)


# Which item of which dataset an exception was raised for, by the frames that it has left.


_FETCHER, _NEXT = "torch.utils.data._utils.fetch", "_next_data"
_WRAPPERS = ("Subset", "ConcatDataset")
_MOST_INDICES, _LONGEST_KEY, _MOST_FILES = 256, 200, 256


def note_failed_fetch() -> None:
    """Notes which item has failed in this worker.

    torch passes on only the traceback's text, and the job's own error must stay as it is.
    """
    error = sys.exc_info()[1]
    if error is None or error.__traceback__ is None or not (found := _in_the_traceback(error)):
        return
    task = dict(variables_of(error.__traceback__.tb_frame)).get("idx")
    if type(task) is int:
        path = _path(sys.modules["multiprocessing"].parent_process().pid, task)
        path.write_text(json.dumps([task, vars(found)]))


def is_a_workers(message: str) -> bool:
    return " in DataLoader worker process " in message


def failed_fetch(error: BaseException, message: str) -> FailedFetch | None:
    """Finds the item for which an error was raised.

    Workers fetch ahead, and the job may have caught earlier errors, so it goes by the task.
    """
    if not is_a_workers(message):
        return _in_the_traceback(error)
    for frame, _ in walk_tb(error.__traceback__):
        loader = (
            attributes_of(frame.f_locals.get("self")) if frame.f_code.co_name == _NEXT else None
        )
        if loader and loader.get("_in_order", True) and type(loader.get("_rcvd_idx")) is int:
            with ignoring(OSError, ValueError):
                task, fields = json.loads(_path(os.getpid(), loader["_rcvd_idx"] - 1).read_text())
                return FailedFetch(**fields) if task == loader["_rcvd_idx"] - 1 else None
    return None


def _path(parent: int, task: int) -> Path:
    return Path(workers_folder(parent), f"{task % _MOST_FILES}.failed_fetch.json")


def _in_the_traceback(error: BaseException) -> FailedFetch | None:
    frames = [frame for frame, _ in walk_tb(error.__traceback__)]
    fetches = [n for n, frame in enumerate(frames) if frame.f_globals.get("__name__") == _FETCHER]
    if not fetches:
        return None
    for frame in frames[fetches[0] :]:
        is_a_wrapper = type(frame.f_locals.get("self")).__name__ in _WRAPPERS
        if frame.f_code.co_name == "__getitem__" and not is_a_wrapper:
            if item := _item_of(frame):
                return item
            break
    variables = frames[fetches[0]].f_locals
    dataset = type(vars(variables["self"]).get("dataset"))
    has_indices = not issubclass(dataset, sys.modules["torch"].utils.data.IterableDataset)
    batch = variables.get("possibly_batched_index") if has_indices else []
    indices = list(map(_key, batch[:_MOST_INDICES] if type(batch) is list else [batch]))
    return FailedFetch(dataset.__name__, indices if all(indices) else [], is_a_batch=True)


def _item_of(frame: FrameType) -> FailedFetch | None:
    """Gives None if the function may have given its argument a new value."""
    import dis

    code, variables = frame.f_code, frame.f_locals
    if code.co_argcount != 2:
        return None
    owner, argument = code.co_varnames[:2]
    stored = (each.argval for each in dis.get_instructions(code) if "STORE" in each.opname)
    if any(argument in (names if type(names) is tuple else [names]) for names in stored):
        return None
    key = _key(variables.get(argument))
    return FailedFetch(type(variables.get(owner)).__name__, [key]) if key else None


def _key(index: object) -> str:
    if type(index) is str:
        return repr(index) if len(index) <= _LONGEST_KEY else ""
    is_numpys = type(index).__module__ == "numpy" and "int" in type(index).__name__
    return str(index) if type(index) is int or is_numpys else ""
