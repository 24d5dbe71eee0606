"""Finds this job's monitor on this node, and starts it if there is none.

The socket has an abstract name, which the kernel frees when its holder dies. Whichever rank manages
to bind it starts the monitor and hands it the socket, so the others can connect at once.
"""

import _socket
import errno
import hashlib
import os
import re
import signal
import sys
import zlib

from stepscope._version import __version__
from stepscope.errors import StepscopeError
from stepscope.job.native.child_process import PACKAGE, HiddenChild, search_path, start_python
from stepscope.procfs import processes
from stepscope.protocol.identity import job_on_this_node, own_lineage
from stepscope.protocol.messages import Connection, Launch, Watch, new_socket
from stepscope.protocol.role import program
from stepscope.store.control import ControlFolder
from stepscope.store.files import daemon_folder
from stepscope.util.environment import ALERT_URL, MIRROR, Mode
from stepscope.util.signal_errors import ignoring
from stepscope.util.threads import sleep

_PROGRAM = PACKAGE / "monitor/launch.py"
# Of Python's variables. The others, such as those for tracing, are meant for the job.
_KEPT = ("PYTHONHOME", "PYTHONDONTWRITEBYTECODE", "PYTHONPYCACHEPREFIX", "PYTHONUTF8")
_TRIES, _BACKLOG = 50, 1024
# What the monitor uploads and sends with. Processes that differ in these never share one.
_FOR_ANOTHER_HOST = re.compile(
    rf"^({ALERT_URL}|{MIRROR}|HOME)$|^(AWS|AZURE|FSSPEC|GCS|GOOGLE|OSS|S3|SSL)_"
    r"|_proxy$|key|token$|secret|passw|credential",
    re.IGNORECASE,
)


class MonitorStart:
    def __init__(self, control: ControlFolder) -> None:
        self._control = control
        self._listener: _socket.socket | None = None
        self._children: list[HiddenChild] = []
        # Those that may share a monitor have all of these in common.
        alike = (
            (__version__, str(PACKAGE), sys.executable, os.geteuid()),
            (str(control.path), str(control.local_root), os.stat("/proc/self/ns/pid").st_ino),
            (
                job_on_this_node(os.environ),
                os.environ.get("SLURM_JOB_ID"),
                _mark_of_the_credentials(),
            ),
        )
        self._name = f"\0stepscope-{hashlib.sha256(ascii(alike).encode()).hexdigest()[:24]}"

    def connect(self) -> Connection:
        for _ in range(_TRIES):
            if (connection := self._connect_or_start()) is None:
                sleep(0.01)
            elif not connection.is_trusted:
                connection.close()
                self.go_alone()
            elif processes.is_stopped(connection.peer_pid) and end_monitor(connection.peer_pid):
                connection.close()
                sleep(0.01)
            else:
                return connection
        self.go_alone()
        raise StepscopeError("another program holds the name of its socket")

    def is_running(self) -> bool:
        client = new_socket()
        try:
            return client.connect_ex(self._name) != errno.ECONNREFUSED
        finally:
            client.close()

    def go_alone(self) -> None:
        """Gives this process a monitor of its own, at a name that nobody can guess."""
        self._name = f"\0stepscope-{os.urandom(12).hex()}"

    def forget(self) -> None:
        """Closes the listener in the child of a fork, which would otherwise keep the name taken."""
        listener, self._listener = self._listener, None
        if listener is not None:
            listener.close()

    def _connect_or_start(self) -> Connection | None:
        """Connects to the monitor, or starts it. Returns None while another rank is starting it."""
        client = new_socket()
        try:
            if (refusal := client.connect_ex(self._name)) == errno.ECONNREFUSED:
                self._listener = listener = new_socket()
                listener.bind(self._name)
                listener.listen(_BACKLOG)
                client.connect(self._name)
                self._start(listener.fileno())
            elif refusal:
                raise OSError(refusal, os.strerror(refusal))
            return Connection(client)
        except BaseException as error:
            client.close()
            if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
                return None
            if isinstance(error, BlockingIOError):  # Whoever holds the name accepts nobody.
                self.go_alone()
            raise
        finally:
            self.forget()

    def _start(self, listener: int) -> None:
        environ = {
            name: value
            for name, value in os.environ.items()
            if name in _KEPT or not name.startswith(("PYTHON", "LD_PRELOAD"))
        }
        environ |= {
            "STEPSCOPE_LOCAL_DIR": str(self._control.local_root.parent),
            "_STEPSCOPE_PATH": os.pathsep.join([str(PACKAGE.parent), *search_path()]),
            "_STEPSCOPE_FINISH_THE_PATH": "1" if _python_is_starting() else "",
            "MALLOC_ARENA_MAX": "1",
        }
        command = ["-S", str(_PROGRAM), self._name[1:]]
        self._children = [each for each in self._children if not each.has_ended()]
        self._children.append(start_python(command, environ, stdin=listener, output=None))


def _python_is_starting() -> bool:
    # Its `.pth` files, of which ours is one, may then have more to add to the path.
    return bool(getattr(getattr(sys.modules.get("site"), "__spec__", None), "_initializing", False))


def _mark_of_the_credentials() -> int:
    # Anyone can read the socket's name, so this is too short to confirm a guess of a secret.
    given = sorted(pair for pair in os.environ.items() if _FOR_ANOTHER_HOST.search(pair[0]))
    return zlib.crc32(ascii(given).encode()) & 0xFFFF


def launch_of(mode: Mode) -> Launch:
    url, mirror = (os.environ.get(name, "").strip() for name in (ALERT_URL, MIRROR))
    command = [program(), *map(str, (getattr(sys, "argv", None) or [])[1:])]
    return Launch(mode.folder, mode.cwd, url, mirror, own_lineage(), command)


def ask_to_be_watched(mode: Mode) -> None:
    """Starts a monitor for a process that may never have a model."""
    connection = MonitorStart(ControlFolder(mode.folder or daemon_folder())).connect()
    connection.send(Watch(__version__, launch_of(mode)))
    connection.close()


def is_a_child_of_a_watched_job(mode: Mode) -> bool:
    control = ControlFolder(mode.folder or daemon_folder())
    return len(own_lineage()) > 1 and MonitorStart(control).is_running()


def end_monitor(pid: int) -> bool:
    """Returns whether that process was one."""
    with ignoring(OSError):
        if str(_PROGRAM) in processes.command(pid):
            os.kill(pid, signal.SIGKILL)
            return True
    return False
