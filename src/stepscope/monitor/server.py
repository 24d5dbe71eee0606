"""The monitor's main thread. It touches no folder, so its heartbeat and its end never hang."""

import os
import resource
import selectors
import signal
import socket
import sys
from contextlib import suppress
from functools import partial
from math import inf
from time import monotonic, sleep

import msgspec

from stepscope._version import __version__
from stepscope.errors import StepscopeError, describe
from stepscope.job.native import gate_trust
from stepscope.monitor.alerts import Alerts
from stepscope.monitor.background import start_thread
from stepscope.monitor.process import JobProcess, Watched
from stepscope.monitor.roles.watch import AgentlessWatch
from stepscope.monitor.runs import Runs
from stepscope.monitor.stacks.sampler import SamplerThread
from stepscope.monitor.uploads import Uploads
from stepscope.procfs import processes
from stepscope.procfs.processes import process_start
from stepscope.protocol import messages
from stepscope.protocol.messages import Connection, Descriptor, unpack
from stepscope.protocol.shared_memory import EXIT_WAITS_S

_TURN_S, _EXIT_TURN_S, _LAST_TURN_S = 1.0, 0.005, 0.1
# For the last files of a process that is gone, and for the ranks to end after our own SIGTERM.
_LAST_WRITE_S = _AFTER_SIGTERM_S = 3.0
_LAST_UPLOAD_S, _WHILE_WAITED_FOR_S, _LINGERS_S = 900.0, 8.0, 3.0
# These adopt orphans, and do not wait for them to end.
_WAIT_FOR_NOBODY = {
    *("bash", "catatonit", "dash", "docker-init", "dumb-init", "init", "pause", "sh", "sleep"),
    *("systemd", "tail", "tini"),
}


class Server:
    def __init__(self, listener: socket.socket, name: str) -> None:
        _take_own_settings()
        self._listener = listener
        listener.setblocking(False)
        self._selector = selectors.DefaultSelector()
        self._selector.register(listener, selectors.EVENT_READ)
        # Each has no process until its first message.
        self._connections: dict[Connection, JobProcess | None] = {}
        self._has_checked_the_gate = False
        self._processes: list[JobProcess] = []
        self._sampler = SamplerThread()
        self._runs = Runs(name, self._sampler)
        self._alerts, self._uploads = Alerts(), Uploads()
        self._outsiders = AgentlessWatch(self._sampler, self._serve_too)
        # The starts of those that have asked to be watched, by their pids.
        self._asking: dict[int, str] = {}
        self._ends_at, self._lingers_until = inf, 0.0
        signal.signal(signal.SIGTERM, self._on_sigterm)

    def serve(self) -> None:
        """Returns after the last process."""
        self._accept()
        while self._is_needed() and (
            monotonic() < self._ends_at or any(map(self._alerts.holds_up, self._processes))
        ):
            ending = any(process.is_about_to_end for process in self._processes)
            turn_s = _EXIT_TURN_S if ending or self._lingers_until else _TURN_S
            for key, _ in self._selector.select(turn_s):
                self._accept() if key.data is None else self._read(key.data)
            for process in self._processes:
                process.look(had_sigterm=self._ends_at < inf)
            finished = [each for each in self._processes if each.is_finished]
            self._alerts.poll()
            for process in [each for each in self._processes if each.gone_at is not None]:
                is_told = not self._alerts.holds_up(process)
                is_late = monotonic() - (process.gone_at or 0) > (
                    _LAST_WRITE_S if is_told else EXIT_WAITS_S
                )
                if is_late or (is_told and process in finished):
                    self._drop(process)
        self._selector.close()
        self._listener.close()
        self._outsiders.close(_LAST_WRITE_S)
        for process in self._processes:
            process.open_the_gate()
        self._alerts.poll()
        self._sampler.wait_for_its_readers(_TURN_S)
        self._send_what_is_left()

    def _send_what_is_left(self) -> None:
        self._uploads.close()
        deadline, is_waited_for = monotonic() + _LAST_UPLOAD_S, False
        while (self._uploads.are_sending or self._alerts.are_sending) and monotonic() < deadline:
            if not is_waited_for and (is_waited_for := _may_be_waited_for()):
                deadline = monotonic() + _WHILE_WAITED_FOR_S
            sleep(_LAST_TURN_S)
            self._alerts.poll()
        if is_waited_for:
            self._alerts.give_up()

    def _is_needed(self) -> bool:
        # After the last agent, it waits a moment to see how the job's other processes end.
        self._asking = {p: start for p, start in self._asking.items() if process_start(p) == start}
        if self._connections or self._processes or self._asking.keys() - {os.getppid()}:
            self._lingers_until = 0
            return True
        if not self._lingers_until:
            self._lingers_until = monotonic() + _LINGERS_S
            self._outsiders.hurry()
        others = self._outsiders.pids
        return bool(others) and os.getppid() not in others and monotonic() < self._lingers_until

    def _serve_too(self, process: Watched) -> None:
        self._alerts.add(process)
        self._uploads.add(process)

    def _on_sigterm(self, *_: object) -> None:
        # A scheduler sends it to every process of the job, and we are to tell how those end.
        self._ends_at = min(self._ends_at, monotonic() + _AFTER_SIGTERM_S)

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                connection = Connection(self._listener.accept()[0])
                if connection.is_trusted:
                    self._connections[connection] = None
                    number = connection.descriptor.number
                    self._selector.register(number, selectors.EVENT_READ, connection)
                else:
                    connection.close()

    def _read(self, connection: Connection) -> None:
        if connection not in self._connections:
            return
        try:
            while (packet := connection.receive(wait=False)) is not None:
                self._take(connection, *unpack(packet))
        except BlockingIOError:
            return
        except Exception as error:
            connection.send(messages.Failed(describe(error)))
        self._close(connection)

    def _take(self, connection: Connection, document: dict[str, object], file: int | None) -> None:
        if (process := self._connections[connection]) is not None:
            if document["type"] == "Update":
                process.take(msgspec.convert(document, messages.Update))
            elif document["type"] == "Exiting" and file is not None:
                process.exit_gate = Descriptor(file)
            else:
                process.take(msgspec.convert(document, messages.StoreAnswer))
        elif document.get("version") != __version__:
            raise StepscopeError(f"stepscope {__version__} has been installed since the job began")
        elif file is None:
            launch = msgspec.convert(document, messages.Watch).launch
            self._asking[connection.peer_pid] = process_start(connection.peer_pid) or ""
            self._outsiders.add(launch)
        elif connection.peer_pid == os.getppid():
            os.close(file)
            connection.send(messages.GoAlone())
            connection.hang_up()
        else:
            self._greet(connection, msgspec.convert(document, messages.Hello), file)

    def _greet(self, connection: Connection, hello: messages.Hello, memory: int) -> None:
        known = (p for p in self._processes if p.hello.start_up_run == hello.start_up_run)
        if (process := next(known, None)) is None:
            process = JobProcess(hello, connection, memory)
            self._processes.append(process)
            self._serve_too(process)
            self._outsiders.add(hello.launch, process)
            start_thread(partial(self._runs.serve, process), process.fail)
            if hello.wants_the_gate_checked:
                self._check_the_gate(process)
        else:  # The job had closed its files.
            self._close(process.connection)
            process.connect(hello, connection, memory)
        self._connections[connection] = process

    def _check_the_gate(self, process: JobProcess) -> None:
        """Checks the gate once for all ranks, which have the same torch."""

        def warn(why: str) -> None:
            process.event_log.warn(f"this build of torch could not be checked: {why}")

        if not self._has_checked_the_gate:
            self._has_checked_the_gate = True
            start_thread(partial(gate_trust.check, process.context.control.local_root), warn)

    def _close(self, connection: Connection | None) -> None:
        if connection is not None and connection in self._connections:
            self._selector.unregister(connection.descriptor.number)
            if (process := self._connections.pop(connection)) is not None:
                process.disconnect()
            connection.close()

    def _drop(self, process: JobProcess) -> None:
        self._close(process.connection)
        self._processes.remove(process)
        process.close()


def _may_be_waited_for() -> bool:
    # Whoever has adopted us may end only after all its children, and have none but ours left.
    with suppress(OSError):
        if processes.name(os.getppid()) in _WAIT_FOR_NOBODY:
            return False
        commands = map(processes.command, processes.children(os.getppid()))
        return all(sys.argv[0] in words or words == [""] for words in commands)
    return False


def _take_own_settings() -> None:
    # A rank may be pinned to the core that it trains on. Each worker takes us a few files.
    with suppress(OSError):
        os.sched_setaffinity(0, range(os.cpu_count() or 1))
    with suppress(OSError, ValueError):
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    # Austin may crash. A limit of one byte also keeps its core from a handler such as apport.
    for limit in (0, 1):
        with suppress(OSError, ValueError):
            most = resource.getrlimit(resource.RLIMIT_CORE)[1]
            resource.setrlimit(resource.RLIMIT_CORE, (limit, most))
