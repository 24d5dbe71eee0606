"""Our threads in the job. They are not `threading`'s, for three reasons.

A job that joins or counts all its threads must not find them. A signal that the job blocks must
not be delivered to them. And on the main thread, a signal's handler may raise between any two lines
of `threading`, which then keeps a lock for ever, or raises an error of its own.
"""

import _thread
import os
import signal
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from sys import getprofile, setprofile
from time import sleep
from typing import Any, TypeVar

from stepscope.errors import StepscopeError

T = TypeVar("T")
# Programs count real-time signals up from the first, and debuggers take the last.
SPARE_SIGNALS = range(60, 52, -1)
_FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT}
_THE_JOBS_SIGNALS = signal.valid_signals() - _FAULTS - set(SPARE_SIGNALS)
_ANSWER_USUALLY_WITHIN_S = 0.1


class Flag:
    """As much of `threading.Event` as we need."""

    def __init__(self) -> None:
        self._is_set = False
        self._unset = _thread.allocate_lock()
        self._unset.acquire()

    def is_set(self) -> bool:
        return self._is_set

    def set(self) -> None:
        if not self._is_set:
            self._is_set = True
            self._unset.release()

    def wait(self, timeout: float = -1) -> bool:
        if not self._is_set and self._unset.acquire(timeout=timeout):
            self._unset.release()
        return self._is_set


class Thread:
    """It starts at once, and does not hold up the exit."""

    def __init__(self, name: str, target: Callable[[], None]) -> None:
        self.name = name
        self.native_id = 0
        self._pid = os.getpid()
        self._ended = Flag()
        self.ident = _thread.start_new_thread(self._run, (target,))

    def is_alive(self) -> bool:
        return self._pid == os.getpid() and not self._ended.is_set()

    def join(self, timeout: float = -1) -> None:
        if self.is_alive():
            self._ended.wait(timeout)

    def _run(self, target: Callable[[], None]) -> None:
        try:
            signal.pthread_sigmask(signal.SIG_BLOCK, _THE_JOBS_SIGNALS)
            self.native_id, self.ident = _thread.get_native_id(), _thread.get_ident()
            _started.add(self)
            target()
        finally:
            _started.discard(self)
            self._ended.set()


_started: set[Thread] = set()


def running() -> list[Thread]:
    return [thread for thread in list(_started) if thread.is_alive()]


class Worker:
    """A thread for calls that may never return. For one caller at a time."""

    def __init__(self, name: str) -> None:
        self._calls: SimpleQueue[Callable[[], Any]] = SimpleQueue()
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
            result, error = self._answers.get(timeout=timeout)
        except Empty:
            raise StepscopeError("it does not answer") from None
        self._unanswered = False
        if error is not None:
            raise error
        return result  # type: ignore[no-any-return]

    @property
    def is_stuck(self) -> bool:
        return self._unanswered and self._answers.empty() and self.thread.is_alive()

    def fail(self, error: Exception) -> None:
        """On its own thread, from inside a call that cannot return."""
        self._answers.put((None, error))

    def _serve(self) -> None:
        while True:
            call = self._calls.get()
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
    """At exit. Returns the threads that are still in one."""
    global _exiting
    _exiting = True
    if any(worker.is_stuck for worker in list(_impatient)):
        sleep(_ANSWER_USUALLY_WITHIN_S)
    return [worker.thread for worker in list(_impatient) if worker.is_stuck]
