"""Which item of which dataset an exception was raised for, by the frames that it has left."""

import json
import os
import sys
from pathlib import Path
from traceback import walk_tb
from types import FrameType

from stepscope.base.signal_errors import ignoring
from stepscope.host.worker_folders import workers_folder
from stepscope.sampling.references import attributes_of, variables_of
from stepscope.store.trouble import FailedFetch

_FETCHER, _NEXT = "torch.utils.data._utils.fetch", "_next_data"
_WRAPPERS = ("Subset", "ConcatDataset")
_MOST_INDICES, _LONGEST_KEY, _MOST_FILES = 256, 200, 256


def note_in_this_worker() -> None:
    """torch passes on only the traceback's text, and the job's own error must stay as it is."""
    error = sys.exc_info()[1]
    if error is None or error.__traceback__ is None or not (found := _in_the_traceback(error)):
        return
    task = dict(variables_of(error.__traceback__.tb_frame)).get("idx")
    if type(task) is int:
        path = _path(sys.modules["multiprocessing"].parent_process().pid, task)
        path.write_text(json.dumps([task, vars(found)]))


def is_a_workers(message: str) -> bool:
    return " in DataLoader worker process " in message


def of(error: BaseException, message: str) -> FailedFetch | None:
    """Workers fetch ahead, and the job may have caught earlier errors, so it goes by the task."""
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
    return FailedFetch(dataset.__name__, indices * all(indices), is_a_batch=True)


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
