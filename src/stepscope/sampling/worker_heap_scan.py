"""The heap scan of a DataLoader worker, which it makes between batches while a folder exists."""

import json
import os
import shutil
from pathlib import Path
from time import monotonic
from typing import Any

from stepscope.base.signal_errors import ignoring
from stepscope.host.memory import worker_pids
from stepscope.host.worker_folders import heap_scan_folder
from stepscope.sampling import heap_scan
from stepscope.store.files import encode_document, write_atomically
from stepscope.store.local import make_private
from stepscope.store.samples import Frame
from stepscope.store.trouble import Holder

_APART_S, _ANSWER_WITHIN_S = 0.5, 3.0
_first: tuple[heap_scan.HeapScan, float] | None = None


def answer(folder: str) -> None:
    """In a worker, on the thread that fetches."""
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


class Request:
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

    def may_yet_answer(self) -> bool:
        waiting = self._folder is not None and not any(self._folder.glob("*.json"))
        return waiting and monotonic() < self._until

    def close(self) -> list[Holder]:
        """Workers are alike, so one speaks for all."""
        folder, self._folder, holders = self._folder, None, list[Holder]()
        if folder is not None:
            for path in folder.glob("*.json"):
                with ignoring(OSError, ValueError):
                    holders = holders or list(map(_holder, json.loads(path.read_bytes())))
            shutil.rmtree(folder, ignore_errors=True)
        return holders


def _holder(fields: dict[str, Any]) -> Holder:
    lines = [Frame(*line) for line in fields.pop("lines")]
    return Holder(lines=lines, **fields)
