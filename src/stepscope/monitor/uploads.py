"""Copies a control folder to its mirror, and captures to their `prof_dir`."""

import os
import shutil
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from time import monotonic

from stepscope.errors import StepscopeError, describe
from stepscope.monitor.background import start_thread
from stepscope.monitor.process import Watched
from stepscope.protocol.context import LogEvent
from stepscope.store import remote, role_log
from stepscope.store.control import CONFIG_NAME, ENDED
from stepscope.store.files import Access
from stepscope.store.remote import RemoteFile
from stepscope.store.status import NODES
from stepscope.util.guard import Backoff

_EVERY_S, _CAPTURE_TRIES = 3.0, 3
# A log that grows is sent whole, so a large one is sent less often.
_LOGS_EVERY_S, _BYTES_A_SECOND = 10.0, 100_000
# The job may still be parsing a capture, and other ranks may still add to it.
_KEPT_LOCALLY_S = 600.0
_MIRRORED = ("alerts", "log", "roles", "samples", "stacks", "steps", "status", NODES)


class Uploads:
    def __init__(self) -> None:
        self._processes: list[Watched] = []
        self._wanted, self._is_idle = threading.Event(), threading.Event()
        self._is_idle.set()
        self._thread: threading.Thread | None = None
        self._sent: dict[Path, tuple[RemoteFile, float]] = {}
        self._saved: deque[tuple[Watched, LogEvent, int]] = deque()
        self._withdrawn: deque[tuple[Watched, str]] = deque()
        self._captures: dict[Path, tuple[float, Access]] = {}
        self._mirroring, self._capturing = Backoff(), Backoff()
        self._is_urgent = self._is_closing = False

    def add(self, process: Watched) -> None:
        process.on_capture_for_a_url = lambda event: self._take(process, event)
        if process.launch.mirror:
            process.copy_to_the_mirror = self.flush
            process.remove_from_the_mirror = lambda name: self._withdrawn.append((process, name))
            self._processes.append(process)
            self._start()

    def flush(self, within_s: float) -> None:
        """Sends all that has changed, and waits for that for so long."""
        self._is_urgent = True
        self._is_idle.clear()
        self._wanted.set()
        self._is_idle.wait(0.0 if self._mirroring.failures else within_s)

    @property
    def are_sending(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def close(self) -> None:
        """Ends the uploads after one more round."""
        self._is_closing = self._is_urgent = True
        self._wanted.set()

    def _take(self, process: Watched, event: LogEvent) -> None:
        self._saved.append((process, event, 1))
        self._start()
        self._wanted.set()

    def _start(self) -> None:
        self._thread = self._thread or start_thread(self._run, lambda why: None)

    def _run(self) -> None:
        while True:
            self._wanted.wait(_EVERY_S)
            self._wanted.clear()
            is_last, is_urgent, self._is_urgent = self._is_closing, self._is_urgent, False
            if self._mirroring.due or is_last:
                self._mirror(is_urgent=is_urgent)
            if not self._wanted.is_set():
                self._is_idle.set()
            while self._saved and (self._capturing.due or is_last):
                self._upload_a_capture(*self._saved.popleft())
            self._finish_captures(is_last=is_last)
            if is_last:
                return

    def _mirror(self, *, is_urgent: bool) -> None:
        ended = [process for process in self._processes if process.gone_at and process.is_finished]
        for process in list(self._processes):
            try:
                self._mirror_one(process, is_urgent=is_urgent or process in ended)
                self._remove_the_withdrawn()
            except StepscopeError as error:
                if not self._mirroring.failures:
                    process.event_log.warn(f"the mirror lags: {error}. The job goes on.")
                self._mirroring.failed()
                return
        self._mirroring.succeeded()
        self._processes[:] = [process for process in self._processes if process not in ended]

    def _mirror_one(self, process: Watched, *, is_urgent: bool) -> None:
        control = process.context.control
        for home in control.homes:
            for name in _files_of(process, home):
                is_prompt = is_urgent or name.startswith(("status", "stacks", "alerts"))
                self._send(home / name, _url_of(process, name), control.access, is_prompt=is_prompt)

    def _remove_the_withdrawn(self) -> None:
        while self._withdrawn:
            process, name = self._withdrawn[0]
            paths = [home / name for home in process.context.control.homes]
            if any(path in self._sent for path in paths):
                remote.remove(_url_of(process, name))
            for path in paths:
                self._sent.pop(path, None)
            self._withdrawn.popleft()

    def _send(self, path: Path, url: str, access: Access, *, is_prompt: bool = True) -> None:
        try:
            info = path.stat()
        except OSError:
            return
        entry, (sent, at) = RemoteFile(info.st_size, info.st_mtime), self._sent.get(path, (None, 0))
        is_due = monotonic() - at > max(_LOGS_EVERY_S, entry.size / _BYTES_A_SECOND)
        if entry != sent and (is_prompt or is_due):
            try:
                remote.upload(path, url, access)
            except StepscopeError:
                if path.exists():  # Otherwise it was withdrawn meanwhile.
                    raise
            self._sent[path] = entry, monotonic()

    def _upload_a_capture(self, process: Watched, event: LogEvent, tries: int) -> None:
        # The request's outcome is held back until now, so that it names where the trace is.
        assert event.outcome is not None and event.outcome.trace is not None
        outcome, trace = event.outcome, event.outcome.trace
        try:
            self._send_a_folder(Path(trace).parent, process.context.control.access)
        except StepscopeError as error:
            self._capturing.failed()
            if tries < _CAPTURE_TRIES:
                self._saved.append((process, event, tries + 1))
                return
            flaw = f"not uploaded: {describe(error)}. It is kept at {trace}"
            process.event_log.warn(flaw)
            outcome = replace(outcome, flaw="; ".join(filter(None, [outcome.flaw, flaw])))
        else:
            self._capturing.succeeded()
            self._captures[Path(trace).parent] = monotonic(), process.context.control.access
            url = str(remote.destination(trace))
            outcome = replace(outcome, trace=url, message=outcome.message.replace(trace, url))
        process.event_log.add(replace(event, outcome=outcome))

    def _send_a_folder(self, folder: Path, access: Access) -> list[Path]:
        paths = [
            p
            for p in sorted(folder.rglob("*"))
            if p.is_file() and "/." not in str(p.relative_to(folder.parent))
        ]
        for path in paths:
            self._send(path, str(remote.destination(str(path))), access)
        return paths

    def _finish_captures(self, *, is_last: bool) -> None:
        for folder, (since, access) in list(self._captures.items()):
            with suppress(OSError, StepscopeError):
                paths = self._send_a_folder(folder, access)
                if is_last or monotonic() - since > _KEPT_LOCALLY_S:
                    del self._captures[folder]
                    for path in paths:
                        self._sent.pop(path, None)
                        path.unlink()
                    if not any(map(Path.is_file, folder.rglob("*"))):
                        shutil.rmtree(folder)


def _url_of(process: Watched, name: str) -> str:
    # A container that starts again has the same process name, and may have an empty folder.
    folder, _, base = name.rpartition("/")
    if folder in ("log", "status") and base.startswith(f"{process.context.identity.name}."):
        is_starting = base.endswith(".starting.json")
        name = f"{folder}/{process.start_up_run if is_starting else process.context.run}-{base}"
    return f"{process.launch.mirror.rstrip('/')}/{name}"


def _files_of(process: Watched, home: Path) -> Iterator[str]:
    """Nodes and jobs may share a folder, and each sends what it has written. The status is last."""
    identity, runs = process.context.identity, (process.context.run, process.start_up_run)
    marks = [f"{run}-{own}." for run in runs for own in (f"rank{identity.rank}", identity.name)]
    marks.append(os.path.basename(role_log.file_name(identity.host, process.pid, process.started)))
    if process.ended_workers:
        marks.append(f"{process.ended_workers}{ENDED}")
    if identity.rank == 0:
        yield CONFIG_NAME
    for folder in _MIRRORED:
        with suppress(OSError):
            for name in sorted(os.listdir(home / folder)):
                is_its_own = name.startswith(tuple(marks))
                if folder == "log":
                    is_its_own = name.startswith(f"{identity.name}.")
                elif folder == "status":
                    is_its_own = f"{folder}/{name}" == process.status_file
                elif folder == "alerts":
                    is_its_own = name.startswith(runs) and ".claim" not in name
                elif folder == NODES and name.startswith(runs[0]) and not is_its_own:
                    content = (home / folder / name).read_bytes()
                    is_its_own = (
                        f'"host": "{identity.host}", "pid": {process.pid},'.encode() in content
                    )
                if is_its_own:
                    yield f"{folder}/{name}"
