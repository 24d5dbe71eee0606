"""Where a process, its monitor and its DataLoader workers meet: in memory, which cannot hang."""

import os

from stepscope.base import processes

# In the folder of workers: a link to the pid of a monitor that Yama has turned away.
MONITOR = "monitor"
# In the request for samples: the monitor cannot read the workers, so they sample themselves.
FROM_INSIDE = "inside"


def request_folder(pid: int) -> str:
    """It exists while a window wants samples of the workers, and takes those samples.

    It is named also by the process's start time, so that one left by a kill misleads nobody.
    """
    return f"/dev/shm/stepscope-{os.getuid()}/{pid}-{processes.stat(pid)[19]}"


def heap_scan_folder(pid: int) -> str:
    return f"{request_folder(pid)}.heap_scan"


def workers_folder(pid: int) -> str:
    """Each worker leaves a file there that is named by its pid, and holds its GIL's layout."""
    return f"{request_folder(pid)}.workers"


def is_watched(pid: int) -> bool:
    """Every process with an agent has made its folder of workers."""
    try:
        return os.path.isdir(workers_folder(pid))
    except OSError:
        return False
