"""One process with no agent: its name, the looks at it, and its status."""

import os
import time
import zlib
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from time import monotonic

from stepscope import classify
from stepscope.errors import StepscopeError, describe
from stepscope.monitor.process import Watched
from stepscope.monitor.roles import finder
from stepscope.monitor.roles.finder import EndingWatch, FoundProcess, ProcessEnding
from stepscope.monitor.stacks import role_samples
from stepscope.monitor.stacks.readers import StackReader
from stepscope.monitor.stacks.samples import FORBIDDEN, NEW_READER_EVERY_S
from stepscope.monitor.stacks.source import Frames
from stepscope.monitor.watch.role_log import RoleRecorder
from stepscope.monitor.writer import ControlWriter
from stepscope.procfs import processes
from stepscope.procfs.processes import process_start
from stepscope.protocol.context import Context, EventLog
from stepscope.protocol.identity import Identity, command_in, known_as, program_in
from stepscope.protocol.messages import Launch
from stepscope.protocol.role import RAYS_DRIVER, program_name
from stepscope.store import stacks
from stepscope.store.control import ControlFolder
from stepscope.store.role_log import RoleSample, WorkState
from stepscope.store.run_log import Stack
from stepscope.store.samples import ThreadState
from stepscope.store.status import DEBUGGING, Status
from stepscope.store.trouble import shortened_stack
from stepscope.util.guard import Backoff

# By role and by the kernel's function in which a process sleeps: what its stack has shown there.
Sleeps = dict[tuple[str, bytes], WorkState]
_NAMED_SOON_S, _STILL_FOR_S, _TOLD_AFTER_S = 3.0, 2.0, 0.02
_THREADS_IN_STAT, _BUSY = 17, 0.5


class AgentlessProcess(Watched):
    def __init__(
        self, found: FoundProcess, launch: Launch, control: ControlFolder, frames: Frames
    ) -> None:
        self.found, self.frames, pid = found, frames, found.pid
        host, began = os.uname().nodename, processes.started(pid)
        job = f"ray-{found.ray_job.split('-')[1]}" if found.ray_job else f"{host}-{pid}"
        is_a_worker = found.is_a_child or found.in_ray not in ("", RAYS_DRIVER)
        identity = Identity(
            host=host,
            pid=pid,
            job=job,
            known_as=known_as(program_name(program_in(found.words)), found.environ, host),
            names_a_role=bool(found.given),
            peers=f"{job} {host}-{pid}",
            ray_job=found.ray_job,
            is_a_worker=is_a_worker,
        )
        # The same for a monitor that takes this one's place.
        mark = zlib.crc32(os.fsencode(processes.unique_name(pid)))
        run = f"{time.strftime('%Y%m%d-%H%M%S', time.localtime(began))}-{mark:08x}"
        context = Context(identity, EventLog(), control, Path(launch.cwd), run)
        command = command_in(found.words)
        launch = replace(launch, command=command[:1] if is_a_worker else command)
        super().__init__(launch, context, began, [pid, *found.above])
        self.ending_watch = EndingWatch(pid)
        self.writer = ControlWriter(context)
        self.roles = RoleRecorder(self, self.writer)
        self.looks: list[RoleSample] = []
        self.state, self._ending = "idle", ProcessEnding("idle")
        self._ended_at: float | None = None
        self.is_named = self.is_a_helper = self._is_suspended = False
        # Why its stacks cannot be read, and when to try again.
        self.why_unread: str | None = None
        self.backoff = Backoff()
        # How much of what it has done has gone without a stack.
        self.need = 0.0
        self._found_at = self._ran_at = self._looked_at = monotonic()
        self._cpu_ns_at_the_look, self._checked_at = -1, time.time()
        self._cpu_ns: int | None = -1
        self._may_have_ended: tuple[float, float] | None = None
        self._last: RoleSample | None = None
        self._is_asleep = self._is_recognised = False
        self._last_stack: Stack = ()
        self._counted = self._counted_as_a_launcher = 0
        self._launches = False
        self._said = object()
        self.is_listed = False

    @property
    def is_patient(self) -> bool:
        """Tells whether it is taking long to reach its function, so that others must not wait for
        that.
        """
        return self._last is not None and monotonic() - self._found_at > _NAMED_SOON_S

    @property
    def is_somewhere_new(self) -> bool:
        """Tells whether it has stood still where it may be stuck, and its stack has not been read
        there.
        """
        if (last := self._last) is None or last.stack or not self._is_asleep:
            return False
        is_idle = self._is_recognised and last.doing is WorkState.WAITING
        return not is_idle and monotonic() - self._ran_at > _STILL_FOR_S

    @property
    def only_launches(self) -> bool:
        """Tells whether it only waits for the programs that it starts.

        A worker may run programs as its work, and a driver waits for its workers at the end.
        """
        identity = self.context.identity
        mostly = 2 * self._counted_as_a_launcher >= self._counted
        return self._launches and mostly and not (identity.is_a_worker or identity.names_a_role)

    def has_ended(self) -> bool:
        """Tells whether the process has ended.

        The clock of its time on a core costs least to read, and stops for good as it ends.
        """
        if self._ended_at is not None:
            return True
        now, before, earlier_ns = time.time(), self._checked_at, self._cpu_ns
        self._checked_at, self._cpu_ns = now, None
        with suppress(OSError):
            self._cpu_ns = processes.cpu_ns(self.pid)
        if self._cpu_ns != earlier_ns:
            if self._ending.crash is None and (crash := self.ending_watch.crash()):
                self.state, self._ending = "exiting", ProcessEnding("exiting", crash)
            # A zombie's clock can still be read, so it may have been one at the last reading.
            pending = self._may_have_ended if self._cpu_ns is None else None
            self._may_have_ended = pending[0] if pending else before, now
        if self._may_have_ended is None or self._cpu_ns not in (earlier_ns, None):
            return False
        if process_start(self.pid) == self.started:
            self._may_have_ended = None
            return False
        self._note_the_ending(*self._may_have_ended)
        return True

    def has_just_ended(self) -> None:
        self._note_the_ending(time.time() - 10 * _TOLD_AFTER_S, time.time() - _TOLD_AFTER_S)

    def _note_the_ending(self, earliest: float, latest: float) -> None:
        # Others may fail because of it, so a failure of its own gets the earlier time.
        self._ended_at = round(latest, 3)
        self._ending, self.gone_at = self.ending_watch.read(earliest), monotonic()
        self.state = self._ending.state
        self.note_whether_dismissed(self._ending.code)

    def look(
        self,
        read: Callable[[], dict[int, role_samples.ThreadSnapshot] | None] | None,
        sleeps: Sleeps,
    ) -> None:
        """Takes one sample.

        With no reader, the kernel still tells whether it runs, and where it sleeps.
        """
        now, cpu_ns, last = monotonic(), processes.cpu_ns(self.pid), self._last
        share = (cpu_ns - self._cpu_ns_at_the_look) / 1e9 / (now - self._looked_at)
        self._cpu_ns_at_the_look, self._looked_at = cpu_ns, now
        self._ran_at = now if share else self._ran_at
        is_as_before = last is not None and self._is_asleep and not share and self.is_named
        if last is not None and is_as_before and (last.stack or read is None):
            look = RoleSample(time.time(), last.doing, last.stack)
        else:
            fields = processes.stat(self.pid)
            self._is_asleep, self._is_suspended = fields[0] in "STt", fields[0] in "Tt"
            place = self._place() if self._is_asleep else b""
            if threads := read and read():
                look = self._with_stacks(threads)
                if place and look.stack == self._last_stack and place == self._place():
                    sleeps[self.context.identity.role, place] = look.doing
            else:
                known = sleeps.get((self.context.identity.role, place))
                self._is_recognised = known is not None
                has_busy_threads = int(fields[_THREADS_IN_STAT]) > 1 and share > _BUSY
                works = not self._is_asleep or has_busy_threads
                doing = (
                    WorkState.WORKING if works else WorkState.WAITING if known is None else known
                )
                look = RoleSample(time.time(), doing, ())
        self._last = look
        if not look.stack:
            self._without_a_stack(look, has_run=bool(share))
        self._counted += 1
        self._counted_as_a_launcher += self._launches
        if self.is_listed:
            self.looks.append(look)

    def _place(self) -> bytes:
        with suppress(OSError):
            return processes.read(f"/proc/{self.pid}/wchan").strip(b"0")
        return b""

    def _with_stacks(self, threads: dict[int, role_samples.ThreadSnapshot]) -> RoleSample:
        main = threads.pop(self.pid)
        doing, stack = role_samples.at_work(main, threads.values(), self.frames, takes_steps=False)
        self._last_stack, self.need = stack, self.need / 2
        self._launches = classify.waits_for_children(main.stack)
        if not self.is_named and main.stack:
            self.is_a_helper = self.found.is_a_child and finder.is_a_helper(main.stack)
            self._name(main.stack)
        return RoleSample(time.time(), doing, stack)

    def _without_a_stack(self, look: RoleSample, *, has_run: bool) -> None:
        self.need += (look.doing is not WorkState.WAITING) + (100 if self.is_somewhere_new else 0)
        if self.why_unread is not None and self.backoff.failures > 1:
            self._launches = self.starts_workers and not has_run
            if not self.is_named:
                self._name(())

    def _name(self, stack: Stack) -> None:
        # A process may have given itself a title since it was found.
        self.found.words = processes.command(self.pid)
        if (role := finder.role_of(self.found, stack)) is not None:
            self.context.identity, self.is_named = replace(self.context.identity, role=role), True

    def describe(self) -> Status:
        status = self.roles.added_to(self.status(self.state))
        status.start_up_run, status.only_a_model = self.start_up_run, True
        status.stack = shortened_stack(self._last.stack if self._last else ())
        status.crash, status.ended_at = self._ending.crash, self._ended_at
        status.ending_is_unknown = not self._ending.is_known and not self.found.given
        status.signal, status.is_suspended = self._ending.signal, self._is_suspended
        if self._last and classify.is_in_a_debugger(self._last.stack):
            status.pause = DEBUGGING
        if self.why_unread is not None and self.backoff.failures > 1 and not self._last_stack:
            status.sampling = (
                f"there are no stacks, since {self.why_unread}. It counts as working while it runs"
            )
        return status

    def publish_any_news(self) -> None:
        """Writes the status if it has changed. The heartbeat is in one file for all."""
        news = self.state, self.event_log.revision, self._is_suspended, self.starts_workers
        if news != self._said:
            status = self.describe()
            self.writer.publish_status(status)
            self._said, self.is_listed = news, True
            self.note(status, self.writer.status_file)

    def flush(self) -> None:
        unwritten, self.looks = self.looks, []
        self.roles.add(unwritten)

    def withdraw(self) -> None:
        """Removes its files, also those that an earlier monitor has written."""
        self.is_listed, self._said = False, object()
        self.remove_files(stacks.file_name(self.start_up_run, 0, "asked.json"))

    def close(self) -> None:
        self.gone_at, self.is_finished = self.gone_at or monotonic(), True
        self.ending_watch.close()


MOST_READERS = 8
# To name a process may use up this many starts at once. They come back one by one.
_STARTS_IN_RESERVE, _A_START_EVERY_S = 256, 20.0
_MOST_UNREAD = 5


class Readers:
    """A fixed number of stack readers, which go to the processes that need one most.

    Each is a process of ours, and to start one costs as much as dozens of samples.
    """

    def __init__(self) -> None:
        # With the time of each one's start, the oldest first.
        self._readers: dict[AgentlessProcess, tuple[StackReader, float]] = {}
        self._unread: dict[AgentlessProcess, int] = {}
        self._reserve, self._counted_at = float(_STARTS_IN_RESERVE), monotonic()
        self._swapped_at = 0.0

    def __contains__(self, process: AgentlessProcess) -> bool:
        return process in self._readers

    def give(self, wanted: Iterable[AgentlessProcess], kept: Collection[AgentlessProcess]) -> None:
        """Gives readers to as many of those as there is room for, without taking one from
        `kept`.
        """
        for process in wanted:
            if process in self._readers or not process.backoff.due:
                continue
            if len(self._readers) >= MOST_READERS:
                spare = [each for each in self._readers if each not in kept]
                if not spare:
                    return
                self.take_back(min(spare, key=lambda each: each.need))
            self._start(process)

    def deal_out(self, outsiders: Collection[AgentlessProcess]) -> None:
        """Gives readers first to those that have no name yet, and then to those whose work has gone
        unread.
        """
        now = monotonic()
        earned, self._counted_at = (now - self._counted_at) / _A_START_EVERY_S, now
        self._reserve = min(self._reserve + earned, _STARTS_IN_RESERVE)
        without = [each for each in outsiders if each not in self._readers and each.backoff.due]
        unnamed = [each for each in outsiders if not each.is_named and not each.is_patient]
        self.give([each for each in without if each in unnamed][: int(self._reserve)], unnamed)
        without = sorted(set(without) - self._readers.keys(), key=lambda each: -each.need)
        self.give(
            without[: min(MOST_READERS - len(self._readers), int(self._reserve))], self._readers
        )
        is_due = now - self._swapped_at > _A_START_EVERY_S
        for process in without[:1] if self._reserve >= 1 else ():
            if process.is_somewhere_new or (is_due and process.need):
                self._swapped_at = now
                self.give([process], unnamed)
        for process, (_, since) in list(self._readers.items())[:1]:
            if now - since > NEW_READER_EVERY_S and not without:
                self.take_back(process)

    def read(self, process: AgentlessProcess) -> dict[int, role_samples.ThreadSnapshot] | None:
        """Reads its threads, by the kernel's number for each.

        None unless a reader has them at once.
        """
        if process not in self._readers:
            return None
        outside = self._readers[process][0]
        try:
            if not outside.is_ready():
                return None
            if (calls := outside.calls(process.pid)) is None:
                self._unread[process] = self._unread.get(process, 0) + 1
                if self._unread[process] >= _MOST_UNREAD:
                    raise StepscopeError("they cannot be read from outside")
                return None
        except (OSError, StepscopeError) as error:
            self._give_up(process, describe(error))
            return None
        self._unread.pop(process, None)
        process.backoff.succeeded()
        process.why_unread = None
        return {
            thread: role_samples.ThreadSnapshot(outside.stack(its), _state(process.pid, thread))
            for thread, its in calls.items()
            if its or thread == process.pid
        }

    def take_back(self, process: AgentlessProcess) -> None:
        self._unread.pop(process, None)
        if (reader := self._readers.pop(process, None)) is not None:
            reader[0].close()

    def _start(self, process: AgentlessProcess) -> None:
        try:
            self._readers[process] = StackReader(process.pid, None, process.frames), monotonic()
            self._readers[process][0].is_ready()
            self._reserve = max(self._reserve - 1, 0)
        except (OSError, StepscopeError) as error:
            why = FORBIDDEN if isinstance(error, PermissionError) else describe(error)
            self._give_up(process, why)

    def _give_up(self, process: AgentlessProcess, why: str) -> None:
        self.take_back(process)
        process.backoff.failed()
        process.why_unread = why


def _state(pid: int, thread: int) -> ThreadState:
    # Who holds the GIL is not known here.
    with suppress(OSError):
        if processes.thread_stat(pid, thread)[:1] == ["R"]:
            return ThreadState.NATIVE
    return ThreadState.BLOCKED
