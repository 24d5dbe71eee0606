"""Turns what the daemon hands out for one process into requests."""

import os
import re
import socket
import struct
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic
from typing import Any

from stepscope.config.loader import from_data
from stepscope.config.model import AS_SOON_AS_POSSIBLE, SWITCHES, Request
from stepscope.config.schema import ExperimentalConfig
from stepscope.config.text import quote
from stepscope.errors import ConfigError
from stepscope.monitor.process import JobProcess
from stepscope.procfs import processes
from stepscope.protocol import daemon, messages
from stepscope.protocol.daemon import NOT_REACHED, UIDS_SETTING, Endpoint

# One daemon, for one process. It may come, go and answer nonsense. Nothing here ever blocks.


_LOST_AFTER_S = 5.0
_MOST_PER_READ = 32
_MOST_PIDS = 10
_CREDENTIALS = struct.Struct("iII")


def lineage(pid: int) -> list[int]:
    """Lists a pid and its ancestors, so that the operator may name the launcher's instead."""
    pids = [pid]
    with suppress(OSError):
        while len(pids) < _MOST_PIDS:
            parent = int(processes.stat(pids[-1])[1])
            if parent <= 1:
                break
            pids.append(parent)
    return pids


class DaemonLink:
    def __init__(
        self,
        endpoint: Endpoint,
        trusted: frozenset[int],
        pid: int,
        device: int,
        warn: Callable[[str], None],
    ) -> None:
        self.endpoint = endpoint
        self.wants_status = endpoint.name == "msMonitor"
        self._trusted = trusted
        self._warn = warn
        self._pid = pid
        # Made once: the daemon knows a process by its set of pids.
        self._poll = daemon.poll(lineage(pid), endpoint.job)
        self._registration = daemon.registration(device, self._pid, endpoint.job)
        self._socket: socket.socket | None = None
        self._path: str | None = None
        self._heard_at: float | None = None
        self._trouble = "it has not answered yet"
        self._asked = False

    @property
    def reached(self) -> bool:
        return self._heard_at is not None and monotonic() - self._heard_at < _LOST_AFTER_S

    @property
    def state(self) -> str:
        return "reached" if self.reached else f"{NOT_REACHED}: {self._trouble}"

    def send(self, status: daemon.TraceStatus, *, runs_npu_monitor: bool) -> None:
        """Tells the daemon our states, and asks it for a config.

        msMonitor hands out nothing until it knows both states.
        """
        states = {
            b"npuTraceStatus": status,
            b"npuMonitorStatus": daemon.TraceStatus(runs_npu_monitor, -1),
        }
        try:
            if not self.reached:
                self._bind()
                self._send(self._registration)
            self._send(self._poll)
            for kind, state in states.items() if self.wants_status else ():
                self._send(daemon.status_report(kind, state, self._pid, self.endpoint.job))
            self._trouble = "it does not answer"
        except BlockingIOError:
            self._trouble = "its queue is full"
        except OSError as error:
            absent = isinstance(error, FileNotFoundError | ConnectionRefusedError)
            self._trouble = "nothing listens there" if absent else error.strerror or str(error)
            self._heard_at = None

    def _send(self, datagram: bytes) -> None:
        assert self._socket is not None
        self._socket.sendto(datagram, self.endpoint.address)
        self._asked = True

    def receive(self) -> list[str]:
        """Returns the configs that have come in."""
        texts: list[str] = []
        if self._socket is None or not self._asked:
            return texts
        for _ in range(_MOST_PER_READ):
            try:
                # With room for the credentials alone, the kernel discards any descriptors sent.
                datagram, extras, _, sender = self._socket.recvmsg(
                    daemon.MAX_DATAGRAM + 1, socket.CMSG_LEN(_CREDENTIALS.size)
                )
            except OSError:
                break
            try:
                self._check_sender(sender, extras)
                text = daemon.config_text(datagram)
            except daemon.BadDatagram as error:
                self._warn(f"dropped a datagram meant to be from {self.endpoint}: {error}")
                continue
            self._heard_at = monotonic()
            if text:
                texts.append(text)
        return texts

    def _check_sender(
        self, sender: str | bytes | None, extras: list[tuple[int, int, bytes]]
    ) -> None:
        given = [data for _, kind, data in extras if kind == socket.SCM_CREDENTIALS]
        uid = _CREDENTIALS.unpack(given[0])[1] if given else None
        if uid not in self._trusted:
            self._trouble = f"it runs as uid {uid}, which {UIDS_SETTING} does not allow"
            raise daemon.BadDatagram(self._trouble)
        name, expected = os.fsdecode(sender or ""), self.endpoint.address
        # Across a container's mount, the same socket has another path.
        if os.path.basename(name) != os.path.basename(expected):
            raise daemon.BadDatagram("it came from another socket")

    def _bind(self) -> None:
        if self._socket is not None and (self._path is None or os.path.exists(self._path)):
            return
        self.close()
        name, folder = f"dynoconfigclient{os.urandom(8).hex()}", self.endpoint.client_folder
        if folder is not None:
            os.stat(self.endpoint.address)  # No file of ours until there is a daemon.
        own = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        try:
            own.setblocking(False)
            own.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
            own.bind(f"\0{name}\0" if folder is None else f"{folder}/{name}")
        except OSError:
            own.close()
            raise
        self._socket = own
        if folder is not None:
            self._path = f"{folder}/{name}"
            os.chmod(self._path, 0o666)  # The daemon may be another user; we check each sender.

    def close(self) -> None:
        own, path, self._socket, self._path = self._socket, self._path, None, None
        if own is not None:
            own.close()
        if path is not None:
            with suppress(OSError):
                os.unlink(path)


# From the text of `dyno gputrace` or `dyno nputrace` to the request that a file would give.


_SAME_NAME = (
    "activities",
    "analyse",
    "async_mode",
    "is_rank",
    "rank_list",
    "start_step",
    *SWITCHES,
)
_KEYS = {f"PROFILE_{key.upper()}": key for key in _SAME_NAME} | {
    "ACTIVITIES_ITERATIONS": "active",
    "ACTIVITIES_WARMUP_ITERATIONS": "warmup",
    "PROFILE_REPORT_INPUT_SHAPES": "record_shapes",
    "WARMUP_ITERATIONS": "warmup",
}
_ASCEND_KEYS = {f"PROFILE_{key.upper()}": key for key in ExperimentalConfig.model_fields}
_DEFAULT_DURATION_MS = 500


@dataclass(frozen=True)
class Order:
    request: Request
    # Seconds since the epoch.
    not_before: float
    # The start step is rounded up to a multiple of this.
    multiple: int
    from_msmonitor: bool
    notes: tuple[str, ...]


def translate(text: str, pid: int) -> Order:
    options = {name: value for name, value in options_of(text).items() if value != "None"}
    if not (log_file := options.pop("ACTIVITIES_LOG_FILE", "")):
        raise ConfigError("it has no ACTIVITIES_LOG_FILE, so it asks for no trace.")
    from_msmonitor = "PROFILE_ACTIVITIES" in options
    data: dict[str, Any] = {"start_step": AS_SOON_AS_POSSIBLE}
    data |= {key: options.pop(name) for name, key in _KEYS.items() if name in options}
    data["experimental_config"] = {
        key: options.pop(name) for name, key in _ASCEND_KEYS.items() if name in options
    }
    if trace_id := options.pop("REQUEST_TRACE_ID", None):
        data["metadata"] = {"trace_id": trace_id}
    if first := _number(options, "PROFILE_START_ITERATION", 0):
        data["start_step"] = first
    duration_ms = _number(options, "ACTIVITIES_DURATION_MSECS", _DEFAULT_DURATION_MS)
    if "active" not in data:
        data["seconds"] = max(duration_ms, 1) / 1000

    # What the CLI prints. A name with no .json in it is shared by all ranks, so it is a folder.
    printed = log_file.replace(".json", f"_{pid}.json")
    is_file = printed.endswith((".json", ".json.gz"))
    data |= {"prof_dir": os.path.dirname(printed) if is_file else printed}
    config = from_data(data | {"gzip": is_file and printed.endswith(".gz")})
    file_name = os.path.basename(printed) if is_file else None
    if file_name is not None and not file_name.isprintable():
        raise ConfigError(f"ACTIVITIES_LOG_FILE is {quote(log_file)}: it has a control character.")

    origin = "dyno nputrace" if from_msmonitor else "dyno gputrace"
    request = Request(os.urandom(6).hex(), config, origin, config.start_step, file_name=file_name)
    not_before = _number(options, "PROFILE_START_TIME", 0) / 1000
    multiple = _number(options, "PROFILE_START_ITERATION_ROUNDUP", 1) or 1
    return Order(request, not_before, multiple, from_msmonitor, _notes(options))


def options_of(text: str) -> dict[str, str]:
    options = {}
    for line in filter(None, map(str.strip, text.split("\n"))):
        name, equals, value = (part.strip() for part in line.partition("="))
        if not equals and not line.startswith("#"):
            raise ConfigError(f"line {quote(line)} is not KEY=VALUE.")
        if equals and not line.startswith("#"):
            options[name] = value
    return options


def _number(options: dict[str, str], name: str, default: int) -> int:
    text = options.pop(name, str(default))
    if not text.isdecimal() or len(text) > 15:
        raise ConfigError(f"{name} is {quote(text)}: expected a whole number, 0 or more.")
    return int(text)


def _notes(left_over: dict[str, str]) -> tuple[str, ...]:
    notes = []
    left_over.pop("PROFILE_MEMORY_DURATION_MSECS", None)
    if left_over.pop("PROFILE_MEMORY", "false").lower() == "true":
        notes.append("no allocator snapshot is written; the trace has the memory events instead")
    if left_over:
        notes.append(f"these options are unknown and ignored: {quote(sorted(left_over))}")
    return tuple(notes)


_ASK_EVERY_S = 0.9
_ALL_HEAR_WITHIN_S = 3.0
# The daemon gives each process another.
_OWN_TRACE_ID = re.compile(r"REQUEST_TRACE_ID=.*")


class DaemonSource:
    def __init__(
        self, process: JobProcess, align: Callable[[str], int], asked_since: Callable[[float], int]
    ) -> None:
        # `asked_since` counts the ranks on this node that have had a request since that time.
        context, variables = process.context, process.hello.daemon_variables
        self._process, self._event_log = process, context.event_log
        self._align, self._asked_since = align, asked_since
        self._local_ranks = context.identity.local_size
        self._released_at: float | None = None
        trusted = daemon.trusted_uids(variables)
        device = context.identity.rank % context.identity.local_size
        self._links = [
            DaemonLink(endpoint, trusted, process.pid, device, self._event_log.warn)
            for endpoint in daemon.endpoints(variables)
        ]
        self._asked_at = -_ASK_EVERY_S
        self._held: tuple[Order, str] | None = None
        self.states: dict[str, str] = {}

    def poll(self) -> Request | None:
        for link in self._links:
            for text in link.receive():
                self._take(text, link)
        if monotonic() - self._asked_at >= _ASK_EVERY_S:
            self._asked_at = monotonic()
            status, facts = _trace_status(self._process), self._process.facts
            for link in self._links:
                link.send(status, runs_npu_monitor=facts.runs_npu_monitor)
        states = {str(link.endpoint): link.state for link in self._links}
        for where, now in states.items():
            if now != self.states.get(where):
                self._event_log.log(f"{where}: {now}")
        self.states = states
        self._note_ranks_left_out()
        return self._release()

    def _note_ranks_left_out(self) -> None:
        if self._released_at is None or time.time() < self._released_at + _ALL_HEAR_WITHIN_S:
            return
        asked, self._released_at = self._asked_since(self._released_at - _ALL_HEAR_WITHIN_S), None
        if 0 < asked < self._local_ranks:
            self._event_log.warn(
                f"the daemon asked {asked} of the {self._local_ranks} ranks on this node. dyno "
                f"asks three unless it is given --process-limit {self._local_ranks}",
                loud=False,
            )

    def _take(self, text: str, link: DaemonLink) -> None:
        try:
            if "NPU_MONITOR_START" in (options := options_of(text)):
                link.wants_status = True
                self._process.send(messages.NpuMonitor(options))
                return
            order = translate(text, self._process.pid)
        except ConfigError as error:
            self._event_log.outcome(
                "daemon", "refused", f"the daemon's request is refused: {error}"
            )
            return
        # Until November 2025, msMonitor listened at dynolog's address.
        link.wants_status |= order.from_msmonitor
        for note in order.notes:
            self._event_log.warn(f"{order.request.origin}: {note}")
        self._drop_held("a newer request replaced it")
        self._held = order, text
        if (wait := order.not_before - time.time()) > 0:
            self._event_log.outcome(
                order.request.id, "delayed", f"its start time is in {wait:.0f} s"
            )

    def _release(self) -> Request | None:
        if self._held is None or time.time() < self._held[0].not_before:
            return None
        (order, text), self._held = self._held, None
        self._released_at = time.time()
        if order.request.start_step != AS_SOON_AS_POSSIBLE:
            return order.request
        start = self._align(_OWN_TRACE_ID.sub("", text))
        if start == AS_SOON_AS_POSSIBLE and order.multiple == 1:
            return order.request
        return order.request.at(
            -(-max(start, self._process.step + 2) // order.multiple) * order.multiple
        )

    def _drop_held(self, why: str) -> None:
        if self._held is not None:
            self._event_log.outcome(self._held[0].request.id, "dropped", f"no window opens: {why}")
            self._held = None

    def close(self) -> None:
        self._drop_held("the job ended")
        for link in self._links:
            link.close()


def _trace_status(process: JobProcess) -> daemon.TraceStatus:
    step, window = process.step, process.facts.window
    if window is None:
        return daemon.TraceStatus(0, step)
    start = window.start if window.is_open else max(window.start, step)
    return daemon.TraceStatus(1 if window.is_open else 2, step, start, start + window.length)
