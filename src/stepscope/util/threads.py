"""Our threads in the job. They are not `threading`'s, for three reasons.

A job that joins or counts all its threads must not find them. A signal that the job blocks must
not be delivered to them. And on the main thread, a signal's handler may raise between any two lines
of `threading`, which then keeps a lock for ever, or raises an error of its own.
"""

import os
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import chain
from sys import getprofile, setprofile
from typing import Any, TypeVar

from stepscope.errors import StepscopeError
from stepscope.util import gc_hooks, unpatched
from stepscope.util.unpatched import Empty, SimpleQueue

T = TypeVar("T")
# Programs count real-time signals up from the first, and debuggers take the last.
SPARE_SIGNALS = range(60, 52, -1)
_FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT}
_THE_JOBS_SIGNALS = signal.valid_signals() - _FAULTS - set(SPARE_SIGNALS)
_ANSWER_USUALLY_WITHIN_S = 0.1
SMALL_STACK = 4 << 20


class Flag:
    """As much of `threading.Event` as we need."""

    def __init__(self) -> None:
        self._is_set = False
        self._unset = unpatched.allocate_lock()
        self._unset.acquire()

    def is_set(self) -> bool:
        return self._is_set

    def set(self) -> None:
        if not self._is_set:
            self._is_set = True
            self._unset.release()

    def wait(self, timeout: float = -1) -> bool:
        if not self._is_set and gc_hooks.lifted_for(partial(self._unset.acquire, True, timeout)):
            self._unset.release()
        return self._is_set


class Thread:
    """It starts at once, and does not hold up the exit."""

    def __init__(self, name: str, target: Callable[[], None], *, stack_bytes: int = 0) -> None:
        # The default stack is as large as `ulimit -s`, which some clusters set to gigabytes.
        self.name = name
        self.native_id = 0
        self._pid = os.getpid()
        self._ended = Flag()
        # No bytecode runs until the size is put back, so no thread of the job's gets ours.
        usual: list[int] = []
        resize = map(usual.append, map(unpatched.stack_size, filter(None, [stack_bytes])))
        start = map(unpatched.start_new_thread, [self._run], [(target,)])
        restore = map(unpatched.stack_size, usual)
        try:
            self.ident = next(filter(None, list(chain(resize, start, restore))))
        except RuntimeError:
            list(restore)
            raise

    def is_alive(self) -> bool:
        return self._pid == os.getpid() and not self._ended.is_set()

    def join(self, timeout: float = -1) -> None:
        if self.is_alive():
            self._ended.wait(timeout)

    def _run(self, target: Callable[[], None]) -> None:
        try:
            gc_hooks.begin_pause()
            signal.pthread_sigmask(signal.SIG_BLOCK, _THE_JOBS_SIGNALS)
            self.native_id, self.ident = unpatched.get_native_id(), unpatched.get_ident()
            _started.add(self)
            target()
        finally:
            _started.discard(self)
            gc_hooks.end_pause()
            self._ended.set()


_started: set[Thread] = set()


def sleep(seconds: float) -> None:
    gc_hooks.lifted_for(partial(unpatched.sleep, seconds))


def of_the_job() -> list[threading.Thread]:
    """Lists the job's threads without `threading.enumerate`, whose lock is only for greenlets under
    gevent.
    """
    return list(vars(threading)["_active"].values())


def current() -> Thread:
    """Returns the thread of ours that calls it."""
    return next(thread for thread in running() if thread.ident == unpatched.get_ident())


def running() -> list[Thread]:
    return [thread for thread in list(_started) if thread.is_alive()]


class Worker:
    """A thread for calls that may never return. For one caller at a time."""

    def __init__(self, name: str) -> None:
        self._calls: SimpleQueue[Callable[[], Any] | None] = SimpleQueue()
        self._answers: SimpleQueue[tuple[Any, Exception | None]] = SimpleQueue()
        self._unanswered = False
        self.thread = Thread(name, self._serve)

    def call(self, function: Callable[[], T], timeout: float | None = None) -> T:
        """Gives up after `timeout`, and at once while an earlier call is stuck."""
        if timeout is not None:
            if _exiting:
                raise StepscopeError("the job has ended")
            _impatient.add(self)
        try:
            if self._unanswered:
                self._answers.get_nowait()
            self._unanswered = True
            self._calls.put(function)
            result, error = gc_hooks.lifted_for(partial(self._answers.get, True, timeout))
        except Empty:
            raise StepscopeError("it does not answer") from None
        self._unanswered = False
        if error is not None:
            raise error
        return result  # type: ignore[no-any-return]

    @property
    def is_stuck(self) -> bool:
        return self._unanswered and self._answers.empty() and self.thread.is_alive()

    def close(self) -> None:
        """Ends its thread after the call that it is in."""
        self._calls.put(None)
        if not self.is_stuck:
            _impatient.discard(self)

    def fail(self, error: Exception) -> None:
        """Answers with an error, on its own thread, from inside a call that cannot return."""
        self._answers.put((None, error))

    def _serve(self) -> None:
        while (call := gc_hooks.lifted_for(self._calls.get)) is not None:
            if getprofile() is not None:
                with suppress(RuntimeError):  # Python 3.11 refuses while another thread sets one.
                    setprofile(None)  # Keeps this thread out of a trace with stacks.
            try:
                self._answers.put((call(), None))
            except Exception as error:
                self.fail(error)
            del call


_impatient: set[Worker] = set()
_exiting = False


def end_calls_with_a_timeout() -> list[Thread]:
    """Ends the waits for calls with a time-out, at exit.

    Returns the threads that are still in one.
    """
    global _exiting
    _exiting = True
    if any(worker.is_stuck for worker in list(_impatient)):
        unpatched.sleep(_ANSWER_USUALLY_WITHIN_S)
    return [worker.thread for worker in list(_impatient) if worker.is_stuck]
