"""Answers `stepscope stacks`."""

import json
import os
import time
from contextlib import closing, suppress
from typing import NamedTuple

from stepscope.errors import StepscopeError
from stepscope.monitor.background import start_thread
from stepscope.monitor.process import JobProcess, Watched
from stepscope.monitor.stacks import role_samples
from stepscope.monitor.stacks.samples import ProcessSampler
from stepscope.monitor.writer import ControlWriter
from stepscope.protocol import messages
from stepscope.protocol.messages import ThreadFrames, Threads
from stepscope.protocol.shared_memory import Word
from stepscope.store import stacks
from stepscope.store.control import ControlFolder
from stepscope.store.files import read_snapshot
from stepscope.store.samples import ThreadState

# Where each thread of a process stands: as it says itself, or if it cannot, from outside.


_ANSWER_WITHIN_S = 1.0


class ThreadStacks(NamedTuple):
    found: Threads
    holds_the_gil: bool = False
    is_suspended: bool = False


def read_thread_stacks(process: JobProcess, samples: ProcessSampler) -> ThreadStacks:
    """Reads where each thread stands, which may take seconds."""
    is_suspended = process.is_stopped
    with suppress(StepscopeError):
        return ThreadStacks(
            stacks_of_an_actor(process.call(Threads, _ANSWER_WITHIN_S, messages.ReadThreads))
        )
    is_suspended |= process.is_stopped
    # Our thread in the job may only be busy, or get no core.
    holds_the_gil, threads = not is_suspended and not process.words[Word.IN_A_CALL], []
    with suppress(OSError, StepscopeError), closing(samples.new_reader()) as outside:
        training = process.thread
        state, holder, _ = outside.activity(training)
        if state is not ThreadState.UNKNOWN:
            holds_the_gil = holder is not None and not is_suspended
        for thread, calls in (outside.calls(training) or {}).items():
            stack = outside.stack(calls)
            if stack and not stack[0].module.startswith("stepscope."):
                threads.append(ThreadFrames(f"thread {thread}", thread == training, list(stack)))
    return ThreadStacks(
        Threads(threads), holds_the_gil and process.connection is not None, is_suspended
    )


def stacks_of_an_actor(found: Threads) -> Threads:
    """Picks the thread that stands for a Ray actor.

    Ray's main thread has none of the user's code, where an actor is threaded or asynchronous.
    """
    if found.training and found.training[-1].module == "ray._private.worker":
        working = (t for t in found.threads if role_samples.may_serve_the_job(tuple(t.frames)))
        if (first := next(working, None)) is not None:
            for thread in found.threads:
                thread.training = thread is first
    return found


_DEEPEST = 100


class StackRequests:
    def __init__(self, control: ControlFolder) -> None:
        self._paths = [str(home / stacks.REQUEST) for home in control.homes]
        self._last = self._read()

    def poll(self) -> str | None:
        """Returns the id of a new request."""
        last, self._last = self._last, self._read() or self._last
        return None if self._last == last else self._last

    def _read(self) -> str | None:
        for path in self._paths:
            if os.access(path, os.R_OK):
                with suppress(OSError):
                    return read_snapshot(path, 1000).id
        return None


class StackAnswers:
    def __init__(self, process: JobProcess, samples: ProcessSampler, writer: ControlWriter) -> None:
        self._process, self._samples, self._writer = process, samples, writer
        self._answered: str | None = None

    def answer(self, request: str) -> None:
        """Answers a request on a thread of its own, so that a frozen rank holds up no other."""
        if request != self._answered:
            self._answered = request
            start_thread(
                lambda: self.write(
                    "asked.json", request, read_thread_stacks(self._process, self._samples)
                ),
                lambda why: self._process.event_log.warn(f"no stacks: {why}", loud=False),
            )

    def write(self, kind: str, cause: str, now: ThreadStacks) -> None:
        write_stacks(self._process, self._writer, kind, cause, now)


def write_stacks(
    process: Watched, writer: ControlWriter, kind: str, cause: str, now: ThreadStacks
) -> None:
    dump = stacks.StackDump(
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
