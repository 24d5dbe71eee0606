"""Answers `stepscope stacks`."""

import json
import os
import time
from contextlib import suppress

from stepscope.monitor.background import start_thread
from stepscope.monitor.job_process import JobProcess
from stepscope.monitor.stacks.samples import Samples
from stepscope.monitor.watch import thread_stacks
from stepscope.monitor.watched import Watched
from stepscope.monitor.writer import ControlWriter
from stepscope.store import stacks
from stepscope.store.control import ControlFolder
from stepscope.store.files import read_snapshot

_DEEPEST = 100


class StackRequests:
    def __init__(self, control: ControlFolder) -> None:
        self._paths = [str(home / stacks.REQUEST) for home in control.homes]
        self._last = self._read()

    def poll(self) -> str | None:
        """The id of a new request."""
        last, self._last = self._last, self._read() or self._last
        return None if self._last == last else self._last

    def _read(self) -> str | None:
        for path in self._paths:
            if os.access(path, os.R_OK):
                with suppress(OSError):
                    return read_snapshot(path, 1000).id
        return None


class StackAnswers:
    def __init__(self, process: JobProcess, samples: Samples, writer: ControlWriter) -> None:
        self._process, self._samples, self._writer = process, samples, writer
        self._answered: str | None = None

    def answer(self, request: str) -> None:
        """On a thread of its own, so that a frozen rank holds up no other."""
        if request != self._answered:
            self._answered = request
            start_thread(
                lambda: self.write(
                    "asked.json", request, thread_stacks.read(self._process, self._samples)
                ),
                lambda why: self._process.event_log.warn(f"no stacks: {why}", loud=False),
            )

    def write(self, kind: str, cause: str, now: thread_stacks.ThreadStacks) -> None:
        write_stacks(self._process, self._writer, kind, cause, now)


def write_stacks(
    process: Watched, writer: ControlWriter, kind: str, cause: str, now: thread_stacks.ThreadStacks
) -> None:
    dump = stacks.Dump(
        version=stacks.VERSION,
        rank=process.context.identity.rank,
        time=time.time(),
        step=process.step,
        cause=cause,
        holds_the_gil=now.holds_the_gil,
        threads=[
            stacks.ThreadStack(
                name=thread.name,
                training=thread.training,
                frames=stacks.frame_texts(thread.frames)[-_DEEPEST:],
            )
            for thread in now.found.threads
        ],
    )
    if dump["threads"]:
        writer.publish_evidence(kind, json.dumps(dump, indent=1).encode())
