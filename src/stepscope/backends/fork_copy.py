"""Do something to a copy of this process, which leaves the job itself untouched."""

import os
import signal
from collections.abc import Callable
from contextlib import suppress

from stepscope.boot.orphans import die_with_parent
from stepscope.errors import StepscopeError

_LIMIT_S = 300


def run_in_copy(work: Callable[[], None]) -> None:
    parent = os.getpid()
    child = os.fork()
    if child == 0:
        code = 1
        try:
            die_with_parent(parent)
            # Our copies of the job's sockets and pipes must not keep them open.
            os.closerange(0, os.sysconf("SC_OPEN_MAX"))
            for _ in range(3):
                os.open(os.devnull, os.O_RDWR)
            # The job's handlers are not ours to run, and a lock may have been held at the fork.
            signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals() - {signal.SIGALRM})
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(_LIMIT_S)
            work()
            code = 0
        finally:
            os._exit(code)
    with suppress(ChildProcessError):  # The job may reap children that it did not start.
        if code := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
            raise StepscopeError(f"the copy of the process ended with code {code}")
