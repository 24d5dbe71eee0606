"""The DataLoader workers of one process, as they have made themselves known."""

import json
import os
from contextlib import closing, suppress
from pathlib import Path

from stepscope.base import processes
from stepscope.errors import StepscopeError
from stepscope.host import pipes, worker_folders
from stepscope.host.blocking import OWN_LOCK
from stepscope.host.frames import Call, Frames
from stepscope.host.gil_layout import GilLayout
from stepscope.monitor.stacks.outside import Outside
from stepscope.store.status import process_start
from stepscope.store.trouble import WorkerStack, shortened_stack


class Workers:
    def __init__(self, folder: str, frames: Frames) -> None:
        self._folder, self._frames = folder, frames

    def living(self) -> list[int]:
        """It clears away the files of those that have ended."""
        pids = []
        with suppress(OSError):
            for pid in map(int, filter(str.isdecimal, os.listdir(self._folder))):
                if process_start(pid) is None:
                    Path(self._folder, str(pid)).unlink(missing_ok=True)
                else:
                    pids.append(pid)
        return sorted(pids)

    def ask_for_leave(self) -> None:
        """Yama has turned us away from their parent, so each of them must let us in too."""
        link = Path(self._folder, worker_folders.MONITOR)
        with suppress(OSError):
            link.unlink(missing_ok=True)
            link.symlink_to(str(os.getpid()))

    def reader(self, pid: int) -> Outside:
        gil = None
        with suppress(ValueError, TypeError):  # It has none, or is just writing it.
            gil = GilLayout(*json.loads(Path(self._folder, str(pid)).read_text()))
        return Outside(pid, gil, self._frames)

    def stacks(self, pids: list[int]) -> list[WorkerStack]:
        """Of those that can be read. They may also be other children."""
        found = []
        for pid in pids:
            with suppress(OSError, StepscopeError), closing(self.reader(pid)) as outside:
                if (calls := outside.calls(pid)) is not None:
                    target, stack = outside.activity(pid).target, outside.stack(calls[pid])
                    # The thread that hands batches over frees no lock of the user's.
                    others = [c for t, c in calls.items() if t != pid and c and not _feeds(c)]
                    is_alone = target == OWN_LOCK and not others and processes.is_a_fork(pid)
                    awaited = pipes.followed(pid, outside.awaited(target, pid, calls))
                    found.append(WorkerStack(pid, shortened_stack(stack), awaited, is_alone))
        return found


def _feeds(calls: list[Call]) -> bool:
    return any(call.file.endswith("multiprocessing/queues.py") for call in calls)
