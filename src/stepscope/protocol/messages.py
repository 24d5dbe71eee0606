"""What a process and its monitor say to each other. Both sides are the same release.

The job pays for each method of a dataclass as it loads this, so most have only `__init__`.
"""

import _socket
import json
import os
import struct
from dataclasses import dataclass, field
from typing import Any, Literal

from stepscope.config.model import Config, Request
from stepscope.protocol.context import LogEvent, StepRange
from stepscope.protocol.identity import Identity
from stepscope.protocol.shared_memory import GilLayout
from stepscope.store.files import encode_document
from stepscope.store.job_facts import BeforeTheModel, Compiler, Work
from stepscope.store.numerics import Save
from stepscope.store.outcome import Outcome
from stepscope.store.samples import Frame, Settings
from stepscope.store.trouble import Crash, OutOfMemory
from stepscope.util.libc import memory_file
from stepscope.util.signal_errors import ignoring


class Message:
    """Its class's name tells the receiver what it is."""


# From the job.


@dataclass
class WindowSteps:
    """Of the window that is open, or else of the one that is next."""

    is_open: bool
    start: int
    length: int


@dataclass
class ProcessFacts:
    """All that the monitor's status needs of the process, beyond the words that they share."""

    identity: Identity
    # "idle", "waiting", "warm-up", "recording", "watching", "writing", "off", "exiting" or
    # "exited".
    state: str
    will_train: bool
    has_an_optimizer: bool
    driver: str | None
    newest_optimizer_since: int
    global_offset: int | None
    dtypes: dict[str, int] | None
    device: str
    after_a_window: str
    backend: str | None
    close: dict[str, str] | None
    window: WindowSteps | None
    windows_opened: int
    last_opened: str | None
    profiled_steps: list[StepRange]
    children: list[int]
    crash: Crash | None
    # It is ending because of this one, which a library has handled.
    signal: int | None
    compiler: Compiler
    first_work: Work | None
    work: Work | None
    runs_npu_monitor: bool
    saves: list[Save]


@dataclass(eq=False, repr=False)
class FirstStep:
    time: float
    step: int
    # The name for the run, unless its ranks agree on another.
    run: str
    settings: Settings
    loop: list[Frame]
    device_bytes: int | None
    device_address: str | None
    # What its process group meets through, if it has one.
    store: Literal["tcp", "other"] | None


@dataclass
class AllocatorRefusal:
    """The allocator's, with its state as a pickle."""

    event: OutOfMemory
    snapshot: bytes | None


@dataclass(eq=False, repr=False)
class Update(Message):
    """Several threads send these, so a part may come twice, and the highest serial counts."""

    serial: int
    facts: ProcessFacts
    events: list[LogEvent] = field(default_factory=list)
    first_step: FirstStep | None = None
    device_rows: list[list[int]] = field(default_factory=list)
    refusal: AllocatorRefusal | None = None


@dataclass(eq=False, repr=False)
class Launch:
    """What a process was started with, and by whom."""

    folder: str | None
    cwd: str
    alert_url: str
    mirror: str
    # Its own pid, and then those of its ancestors in the job.
    lineage: list[int]
    # As in `sys.argv`.
    command: list[str]


@dataclass(eq=False, repr=False)
class Watch(Message):
    """All that a process with STEPSCOPE_ROLE says. It is then watched from outside."""

    version: str
    launch: Launch


@dataclass(eq=False, repr=False)
class Hello(Message):
    """The shared memory comes with it."""

    version: str
    # Its files have this for the run's name until its first step. An exec would give another.
    start_up_run: str
    started: float
    launch: Launch
    program: str
    script: str | None
    is_interactive: bool
    on_ascend: bool
    wants_the_gate_checked: bool
    cann_logs: str
    daemon_variables: dict[str, str]
    gil: GilLayout | None
    before_the_model: BeforeTheModel
    update: Update
    # The rest is what an earlier monitor knew.
    run: str | None
    config: dict[str, Any] | None
    requests: list[str]
    outcomes: list[Outcome]
    warnings: list[str]


@dataclass(eq=False, repr=False)
class Exiting(Message):
    """A socket comes with it. Once Python has ended, the process waits for that to be closed."""


@dataclass(eq=False, repr=False)
class StoreAnswer(Message):
    number: int
    value: Any = None
    error: str | None = None


@dataclass(eq=False, repr=False)
class ThreadFrames:
    name: str
    training: bool
    frames: list[Frame]


@dataclass(eq=False, repr=False)
class Threads:
    threads: list[ThreadFrames]
    # The rank that the training thread sends to or receives from, and the error that it handles.
    peer: int | None = None
    handling: str = ""
    on_behalf_of: str = ""
    # Those that the DataLoader's iterator in which the training thread stands has handed out.
    batches: int = 0

    @property
    def training(self) -> list[Frame]:
        return next((thread.frames for thread in self.threads if thread.training), [])


@dataclass(eq=False, repr=False)
class RecordedCollectives:
    """torch's flight recorders, as the JSON that they give, and each group's ranks."""

    dumps: list[str]
    groups: dict[str, list[int]]


# From the monitor.


@dataclass(eq=False, repr=False)
class Failed(Message):
    """It cannot serve this process."""

    why: str


@dataclass(eq=False, repr=False)
class GoAlone(Message):
    """The monitor is this process's child, so neither may wait for the other to end."""


@dataclass(eq=False, repr=False)
class Say(Message):
    text: str


@dataclass(eq=False, repr=False)
class Configure(Message):
    """The watch's settings. The job keeps the whole config, for a later monitor."""

    request: str | None
    watch: bool
    # None where the user has not said: it is then on for as long as it costs little.
    device_time: bool | None
    config: dict[str, Any] | None


@dataclass(eq=False, repr=False)
class Submit(Message):
    request: Request


@dataclass(eq=False, repr=False)
class CaptureByTheClock(Message):
    request: Request
    # The same on every rank, and so is the capture's folder.
    run: str
    traces: bool


@dataclass(eq=False, repr=False)
class NpuMonitor(Message):
    """A request of `dyno npu-monitor`, as it came."""

    options: dict[str, str]


@dataclass(eq=False, repr=False)
class Joined(Message):
    run: str


@dataclass(eq=False, repr=False)
class Identify(Message):
    """The process may have set its role or its rank since it last said them."""


@dataclass(eq=False, repr=False)
class BetweenCells(Message):
    """The process is a notebook's kernel, and runs no cell."""


@dataclass(eq=False, repr=False)
class Ready(Message):
    """Whatever the config asks of the first step has been sent."""


@dataclass(eq=False, repr=False)
class FatalFile(Message):
    """The file for faulthandler comes with it."""


@dataclass(eq=False, repr=False)
class AllowReading(Message):
    pid: int


@dataclass(eq=False, repr=False)
class Question(Message):
    number: int


@dataclass(eq=False, repr=False)
class ReadThreads(Question):
    only_training: bool = False


@dataclass(eq=False, repr=False)
class ReadCollectives(Question):
    pass


@dataclass(eq=False, repr=False)
class CallStore(Question):
    method: Literal["add", "compare_set", "set"]
    arguments: list[str | int]


def from_the_monitor(document: dict[str, Any]) -> Message:
    """Decodes a message. The monitor has validated all that it sends."""
    kind: type[Message] = globals()[document.pop("type")]
    if isinstance(request := document.get("request"), dict):
        document["request"] = Request(config=Config(**request.pop("config")), **request)
    return kind(**document)


# One end of the socket. To send never blocks, and a message arrives whole or not at all.
#
# It uses `_socket`, which gevent and eventlet leave alone.


# A longer message goes in a file in memory, with this in its place.
_MOST_BYTES, _IN_A_FILE = 32 << 10, b"@"
_DESCRIPTOR, _CREDENTIALS = struct.Struct("i"), struct.Struct("iII")
_ROOM = _socket.CMSG_SPACE(2 * _DESCRIPTOR.size)
_AT_ONCE = _socket.MSG_DONTWAIT | _socket.MSG_NOSIGNAL
Packet = tuple[bytes, list[tuple[int, int, bytes]], int, Any]


def new_socket() -> _socket.socket:
    made = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
    made.setblocking(False)
    return made


class Descriptor:
    """A file of ours. The job may close all its files, and open another with the same number."""

    def __init__(self, number: int) -> None:
        self.number = number
        self._identity = self._identify()

    @property
    def is_ours(self) -> bool:
        return self._identity is not None and self._identify() == self._identity

    def close(self) -> None:
        if self.is_ours:
            self._identity = None
            os.close(self.number)

    def _identify(self) -> tuple[int, int] | None:
        with ignoring(OSError):
            info = os.fstat(self.number)
            return info.st_dev, info.st_ino
        return None


class Connection:
    def __init__(self, connected: _socket.socket) -> None:
        connected.setblocking(True)
        self._socket = connected
        self.descriptor = Descriptor(connected.fileno())
        peer = connected.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, _CREDENTIALS.size)
        self.peer_pid, uid, _ = _CREDENTIALS.unpack(peer)
        # The socket's name has no permissions, so the kernel's word on the peer is the only guard.
        self.is_trusted = uid == os.geteuid() and self.peer_pid > 0

    def send(self, message: Message, descriptor: int | None = None) -> bool:
        """Sends a message. Returns False if the other side is gone, or too far behind."""
        document = {"type": type(message).__name__, **vars(message)}
        content, files = encode_document(document, compact=True), [descriptor]
        try:
            with ignoring(OSError):
                if len(content) > _MOST_BYTES:
                    files.append(file := memory_file())
                    with open(file, "wb", closefd=False) as writer:
                        writer.write(content)
                    content = _IN_A_FILE
                numbers = b"".join(_DESCRIPTOR.pack(n) for n in files if n is not None)
                extras = [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, numbers)] if numbers else []
                if self.descriptor.is_ours:
                    return bool(self._socket.sendmsg([content], extras, _AT_ONCE))
            return False
        finally:
            for made in filter(None, files[1:]):
                os.close(made)

    def receive(self, *, wait: bool = True) -> Packet | None:
        """Receives a packet, or None once the other side has gone.

        Without `wait`, it may raise BlockingIOError.
        """
        flags = _socket.MSG_CMSG_CLOEXEC | (0 if wait else _socket.MSG_DONTWAIT)
        try:
            packet = self._socket.recvmsg(_MOST_BYTES, _ROOM, flags)
        except BlockingIOError:
            raise
        except ConnectionResetError:
            # It went with our messages unread. Its own last ones are still there.
            return self.receive(wait=wait)
        except OSError:
            return None
        return packet if packet[0] else None

    def hang_up(self) -> None:
        """Closes the connection, and wakes a thread that waits in `receive`."""
        if self.descriptor.is_ours:
            with ignoring(OSError):
                self._socket.shutdown(_socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.detach()
        self.descriptor.close()


def unpack(packet: Packet) -> tuple[dict[str, Any], int | None]:
    """Returns the message as plain data, and the file that came with it."""
    content, extras, _, _ = packet
    files = [n for _, _, numbers in extras for (n,) in _DESCRIPTOR.iter_unpack(numbers)]
    if content == _IN_A_FILE:
        if not files:
            raise OSError("a message is lost, since the process has too many open files")
        with open(files.pop(), "rb") as file:
            file.seek(0)
            content = file.read()
    # The decoder of msgspec would refuse a path that is not Unicode.
    return json.loads(content), next(iter(files), None)
