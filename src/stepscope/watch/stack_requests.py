"""Answers `stepscope stacks`."""

import json
import os
import time

from stepscope.base.signal_errors import ignoring
from stepscope.runtime.context import Context
from stepscope.runtime.writer import ControlWriter
from stepscope.steps.counter import counter
from stepscope.steps.meter import meter
from stepscope.store import stacks
from stepscope.store.files import read_snapshot, write_atomically
from stepscope.watch.frames import all_stacks


class StackRequests:
    def __init__(self, context: Context, writer: ControlWriter) -> None:
        self._context, self._writer = context, writer
        self._paths = [str(home / stacks.REQUEST) for home in context.control.homes]
        self._answered = self.read()

    def read(self) -> str | None:
        """The id of the last request."""
        for path in self._paths:
            if os.access(path, os.R_OK):
                with ignoring(OSError):
                    return read_snapshot(path, 1000).id
        return None

    def answer(self, request: str | None) -> bool:
        """Returns whether it was a new one."""
        if request is None or request == self._answered:
            return False
        self._answered = request
        self.write("asked.json", request)
        return True

    def write(self, kind: str, cause: str) -> None:
        rank = self._context.identity.rank
        dump = stacks.Dump(
            version=stacks.VERSION,
            rank=rank,
            time=time.time(),
            step=counter.count,
            cause=cause,
            threads=all_stacks(meter.thread),
        )
        name, content = stacks.file_name(self._context.run, rank, kind), json.dumps(dump, indent=1)
        self._writer.write(
            stacks.FOLDER, lambda home: write_atomically(home / name, content.encode())
        )
