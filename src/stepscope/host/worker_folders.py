"""Where a process, its monitor and its DataLoader workers meet: in memory, which cannot hang."""

import os
from collections.abc import Container

from stepscope.base import notes
from stepscope.base.signal_errors import ignoring

# In the folder of workers: a link to the pid of a monitor that Yama has turned away.
MONITOR = "monitor"
# In the request for samples: the monitor cannot read the workers, so they sample themselves.
FROM_INSIDE = "inside"


def request_folder(pid: int) -> str:
    """It exists while a window wants samples of the workers, and takes those samples."""
    return notes.path_of(pid)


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


def remove_stale_notes(known: Container[int] = ()) -> list[int]:
    """Gives the other living processes that have noted a role. Ray ends workers with a signal."""
    living = []
    for name in os.listdir(notes.folder()):
        if name.endswith(notes.ROLE) and (pid := int(name.partition("-")[0])) not in known:
            path = f"{notes.folder()}/{name}"
            with ignoring(OSError):
                if os.path.exists(f"/proc/{pid}") and notes.path_of(pid) + notes.ROLE == path:
                    living.append(pid)
                else:
                    os.unlink(path)
    return living
