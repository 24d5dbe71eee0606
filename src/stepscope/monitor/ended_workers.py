"""Moves the files of workers that the job has outlived into two, which keep only the last ones.

A job may start workers for every sample, and would otherwise leave files without end.
"""

from collections import deque
from contextlib import suppress
from functools import partial
from pathlib import Path
from time import monotonic

from msgspec.structs import replace

from stepscope.monitor.watched import Watched
from stepscope.monitor.writer import ControlWriter
from stepscope.store import role_log, stacks, status
from stepscope.store.control import ENDED
from stepscope.store.files import encode_document, read_snapshot, write_atomically
from stepscope.store.status import Status

# Those that end with the job keep their files, and so does one that has long been at work.
_OUTLIVED_BY_S, _MOST_LOG_BYTES = 5.0, 128 << 10
_FEWEST_KEPT, _FAILED_KEPT = 32, 8


class EndedWorkers:
    def __init__(self) -> None:
        self._waiting: deque[Watched] = deque()
        # With each one's role log.
        self._kept: list[tuple[Status, str]] = []
        self._run: str | None = None
        self._most_at_once = _FEWEST_KEPT

    def add(self, process: Watched) -> None:
        """Once its last files are written."""
        if process.last_status is not None and process.last_status.start_up_run is not None:
            self._waiting.append(process)

    def gather(self, living: list[Watched]) -> None:
        self._most_at_once = max(self._most_at_once, len(living))
        # One in trouble may be so because of a worker, and the report then needs all of that.
        if not living or any(each.trouble for each in living):
            return
        due = []
        while self._waiting and monotonic() - (self._waiting[0].gone_at or 0) > _OUTLIVED_BY_S:
            process = self._waiting.popleft()
            if process.last_status and len(log := _role_log_of(process)) <= _MOST_LOG_BYTES:
                self._run = self._run or process.start_up_run
                self._kept.append((replace(process.last_status, kept_with=self._run), log))
                due.append(process)
        if due:
            self._write(due[0])
            living[0].ended_workers = self._run
        for process in due:
            name = stacks.file_name(
                process.start_up_run, process.context.identity.rank, "asked.json"
            )
            process.remove_files(_name_of_the_log(process), name)

    def _write(self, process: Watched) -> None:
        earlier, last = self._kept[: -self._most_at_once], self._kept[-self._most_at_once :]
        self._kept = [each for each in earlier if each[0].crash][-_FAILED_KEPT:] + last
        writer, name = ControlWriter(process.context), f"{self._run}{ENDED}"
        logs = role_log.OfEnded(role_log.VERSION, {each.process: log for each, log in self._kept})
        writer.write(role_log.FOLDER, partial(_write_the_logs, name, encode_document(logs)))
        statuses = status.NodeFile(status.VERSION, [each for each, _ in self._kept])
        writer.publish_node(name, encode_document(statuses))


def _write_the_logs(name: str, content: bytes, home: Path) -> None:
    write_atomically(home / role_log.FOLDER / name, content)


def _name_of_the_log(process: Watched) -> str:
    return role_log.file_name(process.context.identity.host, process.pid, process.started)


def _role_log_of(process: Watched) -> str:
    """It is cut just past the limit. One that has been rotated gives its older, full half."""
    for suffix in (".1", ""):
        for home in process.context.control.homes:
            with suppress(OSError):
                path = home / (_name_of_the_log(process) + suffix)
                return read_snapshot(path, _MOST_LOG_BYTES).content.decode()
    return ""
