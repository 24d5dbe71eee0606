"""The job's one thread while idle. It sleeps in the kernel until the monitor says something.

A second one takes its place if it is stuck in a call, or if the job has closed its socket.
"""

import _socket
import os
import struct
from collections.abc import Callable
from time import perf_counter
from typing import Any, TypeVar

from stepscope.errors import StepscopeError
from stepscope.job.agent.monitor_start import MonitorStart, end_monitor
from stepscope.job.backends import profile_hook
from stepscope.job.native import signals
from stepscope.job.step_counter import meter
from stepscope.procfs import processes
from stepscope.protocol import shared_memory
from stepscope.protocol.context import Context
from stepscope.protocol.messages import (
    Connection,
    Descriptor,
    Exiting,
    Failed,
    GoAlone,
    Hello,
    Message,
    Packet,
    from_the_monitor,
    unpack,
)
from stepscope.protocol.shared_memory import Word
from stepscope.util import gc_hooks, libc, threads
from stepscope.util.guard import Backoff, guarded
from stepscope.util.signal_errors import ignoring

T = TypeVar("T")
_STUCK_AFTER_S = 3.0
# A monitor that misses its heartbeat for this long is replaced. Its imports may take longer.
_SILENT_AFTER_S, _STARTS_WITHIN_S = 5.0, 60.0
_STEADY_AFTER_S = 60.0
_MOST_QUIET_FAILURES = 3
_CALL_USUALLY_WITHIN_S, _HURRIED_WAIT_S = 0.1, 0.02


class MonitorLink:
    def __init__(
        self, context: Context, greet: Callable[[], Hello], take: Callable[[Any, int | None], None]
    ) -> None:
        # `take` gets each message of the monitor's, and the file that came with it.
        self._event_log, self._greet, self._take = context.event_log, greet, take
        self._start = MonitorStart(context.control)
        self._share_memory()
        self._connection: Connection | None = None
        self._connected_at = 0.0
        self._backoff = Backoff()
        self._has_tried, self._hurry = threads.Flag(), threads.Flag()
        self.on_connection: Callable[[], None] = lambda: None
        self.cannot_start = self._has_said_why = False
        self._looks_silent = self._was_silent = False
        # The thread that has the present turn serves. The one before ends when it can.
        self._turn = 0
        self._threads: list[threads.Thread] = []
        self._caller: threads.Thread | None = None
        self._closed = False

    # On the job's threads.

    def start(self, wait_s: float) -> None:
        """Connects, and waits so that a process that the job starts next finds this monitor."""
        self._start_thread()
        self._has_tried.wait(wait_s)

    def send(self, message: Message) -> bool:
        connection = self._connection
        return connection is not None and connection.send(message)

    def check(self) -> None:
        """Makes no call that can block."""
        connection, now, words = self._connection, perf_counter(), meter.words
        is_lost = connection is not None and not connection.descriptor.is_ours
        is_stuck = (
            self._caller is self._threads[-1] and now > words[Word.IN_A_CALL] + _STUCK_AFTER_S
        )
        if (is_lost or is_stuck) and not any(each.is_alive() for each in self._threads[:-1]):
            self._start_thread()
        # Twice in a row, since a scheduler may have suspended both sides together.
        is_silent = connection is not None and now > words[Word.HEARTBEAT_AT] + _SILENT_AFTER_S
        if connection is not None and is_silent and self._looks_silent:
            self._was_silent = True
            connection.hang_up()
        self._looks_silent = is_silent

    def hurry(self) -> None:
        """Starts the next monitor now, at exit, if there is none or it is stopped."""
        self._hurry.set()
        connection = self._connection
        if connection is not None and processes.is_stopped(int(meter.words[Word.MONITOR])):
            self._was_silent = True
            connection.hang_up()

    def hold_the_exit(self) -> None:
        """Makes the exit wait for the monitor.

        Only the C library learns the code of a `sys.exit`, so it waits for the monitor there.
        """
        if (gate := self._new_gate()) is not None:
            libc.wait_at_exit_for(gate.detach())

    def exit_at_once(self, code: int, *, waits: bool) -> None:
        """Tells the monitor the code just before `os._exit`, which an older kernel would not."""
        gate = self._new_gate() if waits else None
        page = libc.view_of(self._address, shared_memory.RING_AT)
        shared_memory.EXIT_CODE.pack_into(page, shared_memory.EXIT_CODE_AT, 1, code & 0xFF)
        if gate is not None and (connection := self._connection) is not None:
            self._closed = True
            connection.hang_up()
            libc.wait_and_exit(gate.fileno(), code)

    def _new_gate(self) -> _socket.socket | None:
        with ignoring(OSError):
            ours, theirs = _socket.socketpair()
            ours.setblocking(True)
            time_out = struct.pack("ll", int(shared_memory.EXIT_WAITS_S), 0)
            ours.setsockopt(_socket.SOL_SOCKET, _socket.SO_RCVTIMEO, time_out)
            connection = self._connection
            is_sent = connection is not None and connection.send(Exiting(), theirs.fileno())
            theirs.close()
            if is_sent and perf_counter() < meter.words[Word.HEARTBEAT_AT] + _SILENT_AFTER_S:
                return ours
            ours.close()
        return None

    def close(self) -> None:
        """Ends the link.

        A thread that came back from torch while the interpreter ends would abort the process.
        """
        self._closed = True
        self._hurry.set()
        libc.store_exit_code_at(self._address + shared_memory.EXIT_CODE_AT)
        if (connection := self._connection) is not None:
            connection.hang_up()
        self._threads[-1].join(_CALL_USUALLY_WITHIN_S)
        if (caller := self._caller) is not None:
            signals.put_to_sleep_for_good(caller.ident)

    def forget(self) -> None:
        """Drops the parent's connection in the child of a fork."""
        self._closed = True
        connection, self._connection = self._connection, None
        if connection is not None:
            connection.close()
        self._start.forget()
        self._memory.close()

    def _start_thread(self) -> None:
        self._turn = turn = self._turn + 1
        thread = threads.Thread(
            "stepscope-link", lambda: self._serve(turn), stack_bytes=threads.SMALL_STACK
        )
        self._threads = [*self._threads[-1:], thread]

    def _share_memory(self) -> None:
        self._memory = Descriptor(libc.memory_file())
        os.ftruncate(self._memory.number, shared_memory.SIZE)
        self._address = libc.map_for_good(shared_memory.SIZE, self._memory.number)
        meter.share(libc.view_of(self._address, shared_memory.SIZE))

    # On its own thread.

    def call_that_may_block(self, call: Callable[[], T]) -> T:
        """Makes one such call at a time, so that a thread is always left for the monitor's
        messages.
        """
        if self._caller is not None:
            raise StepscopeError("it does not answer")
        words = meter.words
        words[Word.IN_A_CALL], self._caller = perf_counter(), threads.current()
        try:
            if self._closed:
                raise StepscopeError("the job has ended")
            return gc_hooks.lifted_for(call)
        finally:
            self._caller, words[Word.IN_A_CALL] = None, 0

    def _serve(self, turn: int) -> None:
        while turn == self._turn and not self._closed:
            if (connection := self._connection) is None:
                self._wait_and_connect()
            elif connection.descriptor.is_ours and (
                packet := gc_hooks.lifted_for(connection.receive)
            ):
                profile_hook.leave_trace()
                with guarded(self._event_log.warn):
                    self._open(packet)
            else:
                self._lose(connection)
        if self._closed and (connection := self._connection) is not None:
            connection.close()

    def _open(self, packet: Packet) -> None:
        document, file = unpack(packet)
        if isinstance(message := from_the_monitor(document), Failed):
            self._give_up_for_now(message.why)
        elif isinstance(message, GoAlone):
            self._start.go_alone()
        else:
            self.cannot_start = False
            self._take(message, file)

    def _wait_and_connect(self) -> None:
        if self._hurry.is_set():
            threads.sleep(_HURRIED_WAIT_S)
        else:
            self._hurry.wait(self._backoff.wait_s)
        if not self._closed:
            with guarded(self._could_not_connect):
                self._connect()
        self._has_tried.set()

    def _connect(self) -> None:
        if not self._memory.is_ours:
            self._share_memory()
        meter.words[Word.MONITOR] = 0
        meter.words[Word.HEARTBEAT_AT] = perf_counter() + _STARTS_WITHIN_S
        connection = self._start.connect()
        try:
            connection.send(self._greet(), self._memory.number)
        finally:
            self._connection, self._connected_at = connection, perf_counter()
        self.on_connection()

    def _could_not_connect(self, why: str) -> None:
        self._backoff.failed()
        self._give_up_for_now(why)

    def _lose(self, connection: Connection) -> None:
        was_ours, monitor = connection.descriptor.is_ours, int(meter.words[Word.MONITOR])
        connection.close()
        if connection is not self._connection or self._closed:
            return
        was_silent, self._was_silent, self._connection = self._was_silent, False, None
        if was_silent and not end_monitor(monitor or connection.peer_pid):
            self._start.go_alone()
        if perf_counter() - self._connected_at > _STEADY_AFTER_S:
            self._backoff.succeeded()
        self._backoff.failed()
        if monitor and was_ours:
            how = "stopped answering" if was_silent else "ended"
            self._event_log.warn(f"the monitor {how}, and another was started", loud=False)
        elif was_ours and self._backoff.failures >= _MOST_QUIET_FAILURES:
            self._give_up_for_now("it ends as soon as it starts")

    def _give_up_for_now(self, why: str) -> None:
        self.cannot_start = True
        if not self._has_said_why:
            self._has_said_why = True
            self._event_log.warn(
                f"the monitor cannot start: {why.rstrip('.')}. Until it can, the job runs "
                "unwatched and sees no requests."
            )
