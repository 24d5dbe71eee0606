"""Writes the log and the status file, on the control thread."""

import json
import os
import time
from collections.abc import Callable
from pathlib import Path

from stepscope.agent.context import Context
from stepscope.boot.signal_errors import ignoring
from stepscope.boot.stderr import printable
from stepscope.errors import StepscopeError, describe
from stepscope.store import step_log
from stepscope.store.control import mark_served
from stepscope.store.files import append, write_atomically
from stepscope.store.status import NODES, Status

_LOG_BYTES = 4 << 20


class Publisher:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._name = context.identity.name
        self._marked: str | None = None

    def publish(self, status: Status) -> None:
        ledger = self._context.ledger
        if ledger.lines:
            lines = [ledger.lines.popleft() for _ in range(len(ledger.lines))]
            text = "".join(map(_format, lines)).encode()
            self.write("log", lambda home: _add(home / f"log/{self._name}.log", text, _LOG_BYTES))
        content = json.dumps(status).encode()
        self.write(
            "status", lambda home: write_atomically(home / f"status/{self._name}.json", content)
        )
        if (opened := ledger.last_opened) is not None and opened != self._marked:
            self._marked = opened
            self.write("status", lambda home: mark_served(home, opened, self._context.run))

    def publish_node(self, name: str, content: bytes) -> None:
        self.write(NODES, lambda home: write_atomically(home / NODES / name, content))

    def publish_steps(self, lines: bytes, cap_mb: float) -> None:
        name = f"{step_log.FOLDER}/{self._context.run}-{self._name}.jsonl"
        self.write(step_log.FOLDER, lambda home: _add(home / name, lines, cap_mb * 2**20 / 2))

    def write(self, part: str, write: Callable[[Path], None]) -> None:
        """Calls `write` with the control folder, or else with its stand-in."""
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
                self._context.ledger.warn(
                    f"cannot write to {control.path / part} ({error.strerror or describe(error)}); "
                    f"using {control.stand_in / part}"
                )
            with ignoring(OSError, StepscopeError):
                control.make_stand_in(part)
                write(control.stand_in)


def _add(path: Path, content: bytes, limit: float) -> None:
    """A file that has passed the limit takes the place of the one before it."""
    if append(path, content) > limit:
        os.replace(path, f"{path}.1")
        append(path, b"")


def _format(line: tuple[float, str, str]) -> str:
    moment, level, message = line
    stamp = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment))
    return f"{stamp}.{int(moment % 1 * 1000):03d} {level} {printable(message)}\n"
