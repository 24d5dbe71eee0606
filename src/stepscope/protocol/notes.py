"""The two things that a process with no agent tells a monitor, since nothing else can show them.

Ray's processes note their role and their job. And a process notes the exception that ends it, in a
file that exists only while a monitor watches it. None of this imports, prints or raises anything,
and it keeps functions of its own, since a sandbox may have taken those of `os` away.
"""

import os
import sys
from posix import O_NOFOLLOW, O_TRUNC, O_WRONLY, close, getpid, getuid, open, read, write

from stepscope.protocol.role import parent_in_multiprocessing, role
from stepscope.util.import_hooks import when_imported
from stepscope.util.private_imports import second_instance
from stepscope.util.signal_errors import ignoring

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Container
    from types import ModuleType


ROLE, ENDING = ".role", ".ending"
_LONGEST_MESSAGE = 2000
_has_noted_a_crash = False


def folder() -> str:
    """Returns the folder of the notes. It is in memory, which cannot hang."""
    return f"/dev/shm/stepscope-{getuid()}"


def path_of(pid: int) -> str:
    """Returns the stem of a process's notes.

    It is named also by the process's start time, so that one left by a kill misleads nobody.
    """
    file = open(f"/proc/{pid}/stat", 0)
    try:
        return f"{folder()}/{pid}-{int(read(file, 4096).rpartition(b')')[2].split()[19])}"
    finally:
        close(file)


def install() -> None:
    second_instance("atexit").register(_at_exit)
    when_imported("threading", lambda threading: threading._register_atexit(_after_the_script))
    when_imported("multiprocessing.util", _at_a_childs_exit)


def note(suffix: str, value: object, flags: int = 0) -> None:
    file = open(path_of(getpid()) + suffix, O_WRONLY | O_TRUNC | O_NOFOLLOW | flags, 0o600)
    try:
        write(file, ascii(value).encode())
    finally:
        close(file)


def _at_exit() -> None:
    # A sandbox may be killed for opening a file, so only a driver notes that it has ended well.
    with ignoring(Exception):
        is_a_driver = role.ray_job or role.given or "multiprocessing.util" in sys.modules
        if not _after_the_script() and is_a_driver and parent_in_multiprocessing() is None:
            note(ENDING, None)


def _after_the_script() -> bool:
    """Returns whether it has crashed. Its exit handlers may yet end its workers, or never end."""
    global _has_noted_a_crash
    with ignoring(Exception):
        error = vars(sys).get("last_value")
        if not _has_noted_a_crash and error is not None and has_ended_the_script(error):
            _has_noted_a_crash = True
            _note_the_error(error)
    return _has_noted_a_crash


def _at_a_childs_exit(util: "ModuleType") -> None:
    # A child of multiprocessing runs its finalisers while its exception is still in flight.

    def finalise() -> None:
        if isinstance(error := sys.exc_info()[1], Exception):
            with ignoring(Exception):
                _note_the_error(error)

    def register(_: object = None) -> None:
        util.Finalize(None, finalise, exitpriority=100)

    register()
    util.register_after_fork(role, register)


def has_ended_the_script(error: BaseException) -> bool:
    """Tells whether an error has ended the script.

    A prompt and pytest also set `sys.last_value`, and go on.
    """
    entry = error.__traceback__
    if entry is None or hasattr(sys, "ps1"):
        return False
    return entry.tb_frame.f_globals.get("__name__") in ("__main__", "runpy")


def message_of(error: BaseException) -> str:
    return in_whole_words(str(error))


def in_whole_words(text: str) -> str:
    """Shortens it between words, since half of a secret would no longer be recognised as one."""
    if len(text) <= _LONGEST_MESSAGE:
        return text
    half = _LONGEST_MESSAGE // 2
    return f"{text[:half].rpartition(' ')[0]} ... {text[-half:].partition(' ')[2]}"


def _note_the_error(error: BaseException) -> None:
    frames, entry = [], error.__traceback__
    while entry is not None:
        code, module = entry.tb_frame.f_code, str(entry.tb_frame.f_globals.get("__name__"))
        name = getattr(code, "co_qualname", code.co_name)
        frames.append((name, code.co_filename, entry.tb_lineno or 0, module))
        entry = entry.tb_next
    note(ENDING, (sys.modules["time"].time(), type(error).__name__, message_of(error), frames))


# Where a process, its monitor and its DataLoader workers meet: in memory, which cannot hang.


# In the folder of workers: a link to the pid of a monitor that Yama has turned away.
MONITOR = "monitor"
# In the request for samples: the monitor cannot read the workers, so they sample themselves.
FROM_INSIDE = "inside"


def request_folder(pid: int) -> str:
    """Returns the folder that asks the workers for samples.

    It exists while a window wants samples of the workers, and takes those samples.
    """
    return path_of(pid)


def heap_scan_folder(pid: int) -> str:
    return f"{request_folder(pid)}.heap_scan"


def workers_folder(pid: int) -> str:
    """Returns the folder in which a process's workers make themselves known.

    Each worker leaves a file there that is named by its pid, and holds its GIL's layout.
    """
    return f"{request_folder(pid)}.workers"


def is_watched(pid: int) -> bool:
    """Tells whether a process has an agent.

    Every process with an agent has made its folder of workers.
    """
    try:
        return os.path.isdir(workers_folder(pid))
    except OSError:
        return False


def remove_stale_notes(known: "Container[int]" = ()) -> list[int]:
    """Gives the other living processes that have noted a role. Ray ends workers with a signal."""
    living = []
    for name in os.listdir(folder()):
        if name.endswith(ROLE) and (pid := int(name.partition("-")[0])) not in known:
            path = f"{folder()}/{name}"
            with ignoring(OSError):
                if os.path.exists(f"/proc/{pid}") and path_of(pid) + ROLE == path:
                    living.append(pid)
                else:
                    os.unlink(path)
    return living
