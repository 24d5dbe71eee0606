"""Where each thread of a process stands: as it says itself, or if it cannot, from outside."""

from contextlib import closing, suppress
from typing import NamedTuple

from stepscope.channel import messages
from stepscope.channel.messages import ThreadFrames, Threads
from stepscope.errors import StepscopeError
from stepscope.monitor.job_process import JobProcess
from stepscope.monitor.stacks import looks
from stepscope.monitor.stacks.samples import Samples
from stepscope.steps.shared_memory import Word
from stepscope.store.samples import State

_ANSWER_WITHIN_S = 1.0


class ThreadStacks(NamedTuple):
    found: Threads
    holds_the_gil: bool = False
    is_suspended: bool = False


def read(process: JobProcess, samples: Samples) -> ThreadStacks:
    """It may take seconds."""
    is_suspended = process.is_stopped
    with suppress(StepscopeError):
        return ThreadStacks(
            of_an_actor(process.call(Threads, _ANSWER_WITHIN_S, messages.ReadThreads))
        )
    is_suspended |= process.is_stopped
    # Our thread in the job may only be busy, or get no core.
    holds_the_gil, threads = not is_suspended and not process.words[Word.IN_A_CALL], []
    with suppress(OSError, StepscopeError), closing(samples.new_reader()) as outside:
        training = process.thread
        state, holder, _ = outside.activity(training)
        if state is not State.UNKNOWN:
            holds_the_gil = holder is not None and not is_suspended
        for thread, calls in (outside.calls(training) or {}).items():
            stack = outside.stack(calls)
            if stack and not stack[0].module.startswith("stepscope."):
                threads.append(ThreadFrames(f"thread {thread}", thread == training, list(stack)))
    return ThreadStacks(
        Threads(threads), holds_the_gil and process.connection is not None, is_suspended
    )


def of_an_actor(found: Threads) -> Threads:
    """Ray's main thread has none of the user's code, where an actor is threaded or asynchronous."""
    if found.training and found.training[-1].module == "ray._private.worker":
        working = (t for t in found.threads if looks.may_serve_the_job(tuple(t.frames)))
        if (first := next(working, None)) is not None:
            for thread in found.threads:
                thread.training = thread is first
    return found
