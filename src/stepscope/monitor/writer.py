"""Writes into the control folder, or into its fallback."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from stepscope.errors import StepscopeError, describe
from stepscope.protocol.context import Context, LogEvent
from stepscope.store import stacks, step_log
from stepscope.store.control import ControlFolder, mark_served
from stepscope.store.files import append, encode_document, write_atomically
from stepscope.store.status import NODES, Status, read_file
from stepscope.util.redaction import redacted
from stepscope.util.signal_errors import ignoring
from stepscope.util.stderr import printable


def _status_file_name(control: ControlFolder, process: str, run: str, *, is_starting: bool) -> str:
    # A container gives each launch the same process name. A later one puts its run in front.
    name = f"{process}{'.starting' if is_starting else ''}.json"
    is_taken = any((home / f"status/{run}-{name}").exists() for home in control.homes)
    for home in control.homes:
        with suppress(OSError, StepscopeError, IndexError):
            is_taken |= read_file(home / f"status/{name}")[0].files_run != run
    return f"status/{run}-{name}" if is_taken else f"status/{name}"


_LOG_BYTES = 4 << 20


class ControlWriter:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._name = context.identity.name
        self._marked: str | None = None
        self.status_file: str | None = None

    def publish(self, status: Status) -> None:
        event_log = self._context.event_log
        if event_log.pending:
            lines = [event_log.pending.popleft() for _ in range(len(event_log.pending))]
            text = "".join(map(_format, lines)).encode()
            self.write("log", lambda home: _add(home / f"log/{self._name}.log", text, _LOG_BYTES))
        self.publish_status(status)

    def publish_status(self, status: Status) -> None:
        control, is_starting = self._context.control, status.start_up_run is not None
        name = self.status_file = self.status_file or _status_file_name(
            control, self._name, status.files_run, is_starting=is_starting
        )
        content = encode_document(status)
        self.write("status", lambda home: write_atomically(home / name, content))

    def mark_served(self, request: str | None) -> None:
        if request is not None and request != self._marked:
            self._marked = request
            self.write("status", lambda home: mark_served(home, request, self._context.run))

    def publish_evidence(self, kind: str, content: bytes) -> None:
        """Writes one of the rank's files of evidence. `kind` is one of `stacks.file_name`."""
        name = stacks.file_name(self._context.run, self._context.identity.rank, kind)
        self.write(stacks.FOLDER, lambda home: write_atomically(home / name, content))

    def publish_node(self, name: str, content: bytes) -> None:
        self.write(NODES, lambda home: write_atomically(home / NODES / name, content))

    def publish_steps(self, lines: bytes, cap_mb: float) -> None:
        name = f"{step_log.FOLDER}/{self._context.run}-{self._name}.jsonl"
        self.write(step_log.FOLDER, lambda home: _add(home / name, lines, cap_mb * 2**20 / 2))

    def write(self, part: str, write: Callable[[Path], None]) -> None:
        """Calls `write` with the control folder, or else with its fallback."""
        control = self._context.control
        try:
            try:
                write(control.path)
            except FileNotFoundError:
                # Never the control folder itself, which its owner may be replacing.
                for folder in (part.partition("/")[0], part):
                    (control.path / folder).mkdir(exist_ok=True)
                write(control.path)
        except OSError as error:
            # A missing folder is the watcher's to report, once it has stayed missing.
            if not isinstance(error, FileNotFoundError):
                self._context.event_log.warn(
                    f"cannot write to {control.path / part} ({error.strerror or describe(error)}); "
                    f"using {control.fallback / part}"
                )
            with ignoring(OSError, StepscopeError):
                control.make_fallback(part)
                write(control.fallback)


def _add(path: Path, content: bytes, limit: float) -> None:
    # A file that has passed the limit takes the place of the one before it.
    if append(path, content) > limit:
        os.replace(path, f"{path}.1")
        append(path, b"")


def _format(event: LogEvent) -> str:
    stamp = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(event.time))
    message = printable(redacted(event.message))
    return f"{stamp}.{int(event.time % 1 * 1000):03d} {event.level} {message}\n"
