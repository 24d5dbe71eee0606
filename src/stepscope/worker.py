"""A thread for calls that may never return."""

import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue
from sys import getprofile, setprofile
from typing import Any, TypeVar

T = TypeVar("T")


class Worker:
    """Unlike an executor's thread, it does not hold up the exit. For one caller at a time."""

    def __init__(self, name: str) -> None:
        self._calls: SimpleQueue[Callable[[], Any]] = SimpleQueue()
        self._answers: SimpleQueue[tuple[Any, Exception | None]] = SimpleQueue()
        self._unanswered = False
        self.thread = threading.Thread(target=self._serve, name=name, daemon=True)
        self.thread.start()

    def call(self, function: Callable[[], T], timeout: float | None = None) -> T:
        """Raises TimeoutError after `timeout`, and at once while an earlier call is stuck."""
        try:
            if self._unanswered:
                self._answers.get_nowait()
            self._unanswered = True
            self._calls.put(function)
            result, error = self._answers.get(timeout=timeout)
        except Empty:
            raise TimeoutError("it does not answer") from None
        self._unanswered = False
        if error is not None:
            raise error
        return result  # type: ignore[no-any-return]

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
