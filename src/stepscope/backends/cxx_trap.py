"""A thread on which a C++ exception does not end the process.

ctypes cannot catch one, so C++ would call std::terminate and abort the job. We put our own
terminate handler in place for the length of each call. A handler must not return, so ours reports
the failure and parks the thread for good.
"""

import ctypes
import os
import sys
import threading
from collections.abc import Callable
from queue import SimpleQueue

from stepscope.errors import StepscopeError

_Handler = ctypes.CFUNCTYPE(None)


class Trap:
    def __init__(self, library: ctypes.CDLL) -> None:
        self.sprung = False
        self._set_terminate = library["_ZSt13set_terminatePFvvE"]
        self._set_terminate.restype = ctypes.c_void_p
        self._set_terminate.argtypes = [ctypes.c_void_p]
        self._handler = _Handler(self._on_terminate)
        self._previous: int | None = None
        self._thread: threading.Thread | None = None
        self._work: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._results: SimpleQueue[Exception | None] = SimpleQueue()

    def start(self) -> None:
        """Called ahead of need, since Python may refuse new threads once it is exiting."""
        if self._thread is None or not self._thread.is_alive():
            self._work, self._results = SimpleQueue(), SimpleQueue()
            self._thread = threading.Thread(target=self._serve, name="stepscope-close", daemon=True)
            self._thread.start()

    def run(self, work: Callable[[], None]) -> None:
        """For one caller at a time."""
        self._work.put(work)
        if (error := self._results.get()) is not None:
            raise error

    def _serve(self) -> None:
        while True:
            self._results.put(self._call(self._work.get()))

    def _call(self, work: Callable[[], None]) -> Exception | None:
        sys.setprofile(None)
        self._previous = self._set_terminate(self._handler)
        try:
            work()
        except Exception as error:
            return error
        finally:
            self._set_terminate(self._previous)
        return None

    def _on_terminate(self) -> None:
        if self._thread is None or threading.get_ident() != self._thread.ident:
            if self._previous:
                _Handler(self._previous)()
            os.abort()
        self._set_terminate(self._previous)
        self.sprung = True
        self._results.put(StepscopeError("torch threw a C++ exception while closing the window"))
        threading.Event().wait()
