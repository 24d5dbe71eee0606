"""The exit code of a process that is no child of ours."""

import fcntl
import os
import struct
from contextlib import suppress

from stepscope.base import processes

# Linux tells the exit status of a process that has been reaped from 6.15 on: `struct pidfd_info`.
_PIDFD_GET_INFO, _HAS_EXIT, _INFO = 0xC040FF0B, 1 << 3, struct.Struct("Q52xi")
_EXIT_STATUS_IN_STAT = 49


class ExitCode:
    def __init__(self, pid: int) -> None:
        self._pid = pid
        # It becomes readable as the process ends. Linux has it from 5.3 on.
        self.handle: int | None = None
        with suppress(AttributeError, OSError):
            self.handle = os.pidfd_open(pid)

    def read(self) -> int | None:
        """Once it has ended. It is negative for a signal, and None if the kernel has forgotten."""
        with suppress(OSError, IndexError):
            if (fields := processes.stat(self._pid))[0] in "ZX":
                return os.waitstatus_to_exitcode(int(fields[_EXIT_STATUS_IN_STAT]))
        if self.handle is not None:
            with suppress(OSError):
                asked = _INFO.pack(_HAS_EXIT, 0)
                mask, status = _INFO.unpack(fcntl.ioctl(self.handle, _PIDFD_GET_INFO, asked))
                return os.waitstatus_to_exitcode(status) if mask & _HAS_EXIT else None
        return None

    def close(self) -> None:
        handle, self.handle = self.handle, None
        if handle is not None:
            os.close(handle)
