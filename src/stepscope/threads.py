"""Threads that the job's main thread can use.

There, a signal's handler may raise between any two lines of `threading`, which then keeps a lock
for ever, or raises an error of its own in place of the job's.
"""

import _thread
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from sys import getprofile, setprofile
from time import sleep
from typing import Any, TypeVar

from stepscope.errors import StepscopeError

T = TypeVar("T")
_START_WITHIN_S = 10.0
_ANSWER_USUALLY_WITHIN_S = 0.1


class Flag:
    """As much of `threading.Event` as we need."""

    def __init__(self) -> None:
        self._is_set = False
        self._unset = threading.Lock()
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


def start(make_thread: Callable[[], threading.Thread]) -> None:
    """The caller need not hold the thread, whose end runs a weak reference's Python callback."""
    done, started = Flag(), Flag()

    def start_it() -> None:
        with suppress(RuntimeError):
            make_thread().start()
            started.set()
        done.set()

    _thread.start_new_thread(start_it, ())
    if not done.wait(_START_WITHIN_S) or not started.is_set():
        raise RuntimeError("can't start new thread")


class Worker:
    """A thread for calls that may never return, which does not hold up the exit.

    For one caller at a time.
    """

    def __init__(self, name: str) -> None:
        self._calls: SimpleQueue[Callable[[], Any]] = SimpleQueue()
        self._answers: SimpleQueue[tuple[Any, Exception | None]] = SimpleQueue()
        self._unanswered = False
        self.thread = threading.Thread(target=self._serve, name=name, daemon=True)
        start(lambda: self.thread)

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
                setprofile(None)  # Keeps this thread out of a trace with stacks.
            try:
                self._answers.put((call(), None))
            except Exception as error:
                self.fail(error)
            del call


_impatient: set[Worker] = set()
_exiting = False


def end_calls_with_a_timeout() -> list[threading.Thread]:
    """At exit. Returns the threads that are still in one."""
    global _exiting
    _exiting = True
    if any(worker.is_stuck for worker in list(_impatient)):
        sleep(_ANSWER_USUALLY_WITHIN_S)
    return [worker.thread for worker in list(_impatient) if worker.is_stuck]
