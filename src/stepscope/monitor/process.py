"""The processes that the monitor watches: any process, one with an agent, and those of one run."""

import itertools
import mmap
import os
import pwd
import shutil
import signal
import threading
import time
import zlib
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, TimeoutError
from contextlib import suppress
from dataclasses import replace
from functools import cache
from math import inf
from pathlib import Path
from signal import SIGTERM
from time import monotonic, perf_counter
from typing import Any

import msgspec

from stepscope.classify import health
from stepscope.errors import StepscopeError
from stepscope.monitor import writer
from stepscope.procfs import processes
from stepscope.procfs.memory import kill_count_files
from stepscope.procfs.processes import ExitCode, process_start
from stepscope.protocol import messages, shared_memory
from stepscope.protocol.context import Context, EventLog, LogEvent
from stepscope.protocol.messages import Connection, Descriptor, Launch
from stepscope.protocol.notes import is_watched, request_folder, workers_folder
from stepscope.protocol.shared_memory import Word
from stepscope.store import remote, status
from stepscope.store.control import ControlFolder
from stepscope.store.files import daemon_folder
from stepscope.store.job_facts import Compiler
from stepscope.store.status import WAITING
from stepscope.store.step_sources import BACKWARD_PASSES
from stepscope.store.trouble import KillCount, kills_in
from stepscope.util.environment import receiver_id
from stepscope.util.redaction import redacted, redacted_command
from stepscope.util.wording import shortened

STANDS_STILL = "stands still"
_MOST_WORDS, _LONGEST_WORD = 80, 200


class Watched:
    """What the monitor knows of any process that it watches, whether or not that has an agent."""

    def __init__(self, launch: Launch, context: Context, since: float, kin: list[int]) -> None:
        # `kin` has its own pid, and then those of its ancestors in the job.
        self.launch, self.context, self.since = launch, context, since
        self.pid, self.event_log = context.identity.pid, context.event_log
        self.started = processes.process_start(self.pid)
        # Its files have this for the run's name until its first step.
        self.start_up_run = context.run
        self.kin, self._ties = kin, list[str]()
        for pid in kin:
            with suppress(OSError):
                self._ties.append(processes.unique_name(pid))
        self.starts_workers = self.was_dismissed = False
        self.on_capture_for_a_url: Callable[[LogEvent], None] = lambda event: None
        self.copy_to_the_mirror: Callable[[float], None] = lambda within_s: None
        self.remove_from_the_mirror: Callable[[str], None] = lambda name: None
        # The last that was written, and what it has said is wrong, if anything.
        self.last_status: status.Status | None = None
        self.status_file: str | None = None
        self.trouble: str | None = None
        # That of its start-up stays until its run has written one, so a reader always finds either.
        self.has_an_outdated_status = False
        self.bad_values: tuple[object, ...] = ()
        # The run whose name the files of its job's ended workers have.
        self.ended_workers: str | None = None
        self._command = redacted_command(launch.command)
        self._shown_command = _brief(self._command)
        self._alerts_to = receiver_id(launch.alert_url) if launch.alert_url else None
        self.gone_at: float | None = None
        # Its last files are written.
        self.is_finished = False
        counts = ((file, kills_in(file)) for file in kill_count_files(process=str(self.pid)))
        self._kills = next((KillCount(f, n) for f, n in counts if n is not None), None)

    @property
    def step(self) -> int:
        return 0

    @property
    def step_s(self) -> float:
        return 0

    @property
    def memory_grows(self) -> bool:
        return False

    def note(self, written: status.Status, file: str | None) -> None:
        if self.has_an_outdated_status:
            self.has_an_outdated_status = False
            self.remove_files()
        self.last_status, self.status_file, crash = written, file, written.crash
        self.bad_values = written.values.lasting if written.values else ()
        if crash or written.state == "dead" or written.signal:
            self.trouble = f"{crash.kind}: {crash.message}" if crash else "killed"
        else:
            self.trouble = STANDS_STILL if written.health in ("stalled", WAITING) else None

    def note_whether_dismissed(self, code: int | None) -> None:
        """Notes whether the worker's parent has ended it on purpose.

        `code` is the kernel's. `terminate` sends SIGTERM, and `ray.kill` gives code 1.
        """
        identity = self.context.identity
        if identity.is_a_worker and identity.ray_job:
            self.was_dismissed = code == 1
        elif identity.is_a_worker and identity.world_size == 1 and code == -signal.SIGTERM:
            self.was_dismissed = not any(map(processes.is_ending, self.kin[1:2]))

    def remove_files(self, *more: str) -> None:
        """Removes its status from before any step, which an earlier monitor may have written, and
        those files.
        """
        control, identity = self.context.control, self.context.identity
        name = writer._status_file_name(control, identity.name, self.start_up_run, is_starting=True)
        self.last_status = self.status_file = None
        self.remove(name, *more)

    def remove(self, *names: str) -> None:
        for each in names:
            self.remove_from_the_mirror(each)
            for home in self.context.control.homes:
                with suppress(OSError):
                    os.unlink(home / each)

    def _mark_of_the_launch(self) -> str:
        """Tasks of a job array have one command, and a job that is submitted again has a new id."""
        identity, launch = self.context.identity, self.launch
        scheduled = map(os.environ.get, ("SLURM_JOB_NAME", "SLURM_ARRAY_TASK_ID"))
        pod = identity.known_as.partition("(Kubernetes")[2]
        alike = self._command, launch.cwd, identity.names_a_role and identity.role, pod, *scheduled
        return f"{zlib.crc32(ascii(alike).encode()):08x}"

    def status(self, state: str) -> status.Status:
        """Builds the part of the status that all processes have."""
        identity = self.context.identity
        found = status.Status(
            version=status.VERSION,
            updated=time.time(),
            host=identity.host,
            pid=identity.pid,
            process_start=self.started,
            job=identity.job,
            run=self.context.run,
            rank=identity.rank,
            world_size=identity.world_size,
            mode="daemon" if self.launch.folder is None else "file",
            daemons={},
            state=state,
            step=self.step,
            global_step=None,
            step_time_s=None,
            recent=None,
            driver=None,
            backend=None,
            close=None,
            config_error=None,
            outcomes=list(self.event_log.outcomes),
            warnings=list(map(redacted, list(self.event_log.warnings))),
            health="starting",
            watched_from=round(self.since, 3),
            kills=self._kills,
            monitor=None if self.gone_at is not None else os.getpid(),
            name=identity.known_as,
            command=self._shown_command,
            folder=self.launch.cwd,
            was_dismissed=self.was_dismissed,
            owner=_owner(),
            role=identity.role,
            kin=status.Lineage(
                ties=[*self._ties, *filter(None, [identity.ray_job])],
                peers=identity.peers,
                names_a_role=identity.names_a_role,
                starts_workers=self.starts_workers
                or bool(identity.ray_job and not identity.is_a_worker),
                has_an_optimizer=False,
                command=self._mark_of_the_launch(),
                wants_alerts=self._alerts_to is not None,
                alerts_to=self._alerts_to,
            ),
        )
        if state == "dead":
            health.count_kills(found)
        return found


def is_saved_for_a_url(event: LogEvent) -> bool:
    """Tells whether the event is of a finished capture that is to be uploaded."""
    outcome = event.outcome
    return bool(outcome and outcome.kind == "saved" and remote.destination(outcome.trace or ""))


def _brief(command: list[str]) -> list[str]:
    # Every heartbeat has it.
    half = _MOST_WORDS // 2
    words = command if len(command) <= _MOST_WORDS else [*command[:half], "...", *command[-half:]]
    return [shortened(word, _LONGEST_WORD) for word in words]


@cache
def _owner() -> str:
    # A container's user may have no name.
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return str(os.getuid())


EARLY_S, _MANY_RANKS = 60.0, 4
_LOOK_EVERY_S = 2.0
_COMES_BACK_WITHIN_S = 5.0
_EXECED = "it has replaced itself with another program (exec), and how that ends is not seen"


class JobProcess(Watched):
    """A process with an agent, as the monitor sees it: its socket, shared memory and news."""

    def __init__(self, hello: messages.Hello, connection: Connection, memory: int) -> None:
        self.hello, self.facts, self._serial = hello, hello.update.facts, 0
        self.on_news: Callable[[], None] = lambda: None
        event_log = EventLog(lambda text: self.send(messages.Say(text)), self._tell)
        event_log.outcomes += hello.outcomes
        event_log.warnings += hello.warnings
        launch, identity = hello.launch, self.facts.identity
        control = ControlFolder(launch.folder or daemon_folder())
        context = Context(identity, event_log, control, Path(launch.cwd), hello.start_up_run)
        above = filter(is_watched, processes.ancestors(launch.lineage[-1]))
        super().__init__(launch, context, hello.started, [*launch.lineage, *above])
        self.has_many_workers = False
        self.counted_since: float | None = None
        self.first_step: messages.FirstStep | None = None
        self.device_rows: deque[list[int]] = deque(maxlen=10_000)
        self.refusals: deque[messages.AllocatorRefusal] = deque(maxlen=1)
        self.exit_code: int | None = None
        self._kernels_code, self._killed_by = ExitCode(self.pid), 0
        # Until this is closed, the process lingers after Python has ended.
        self.exit_gate: Descriptor | None = None
        self.request_folder = self.workers_folder = ""
        with suppress(OSError):
            self.request_folder = request_folder(self.pid)
            self.workers_folder = workers_folder(self.pid)
        self._outbox: deque[tuple[messages.Message, Descriptor | None]] = deque(maxlen=500)
        self._last_sent: dict[type, messages.Message] = {}
        self._sending = threading.Lock()
        self._numbers = itertools.count(1)
        self._questions: dict[int, Future[Any]] = {}
        self._recent_events: deque[LogEvent] = deque(maxlen=100)
        self._recent_rows: deque[list[int]] = deque(maxlen=300)
        self._was_gone = False
        self._looked_at = self._disconnected_at = 0.0
        self._memory_file: Descriptor | None = None
        self.connection: Connection | None = None
        self.connect(hello, connection, memory)

    # On any thread.

    @property
    def step(self) -> int:
        return int(self.words[Word.STEP])

    @property
    def is_one_of_many(self) -> bool:
        """Tells whether it is one of many processes, after its first minute.

        The monitor then does all for it less often, to stay cheap.
        """
        is_settled = self.first_step is not None and time.time() - self.first_step.time > EARLY_S
        return is_settled and (
            self.has_many_workers or self.context.identity.local_size >= _MANY_RANKS
        )

    @property
    def step_s(self) -> float:
        return self.words[Word.STEP_S]

    @property
    def memory_grows(self) -> bool:
        return bool(self.words[Word.MEMORY_GROWS])

    @property
    def ticked_at(self) -> float:
        """Returns when the last step ended, or 0 before the first."""
        return self.words[Word.STEP_ENDED_AT]

    @property
    def thread(self) -> int:
        return int(self.words[Word.THREAD]) or self.pid

    @property
    def has_ended(self) -> bool:
        return self.gone_at is not None or self.facts.state == "exited"

    @property
    def ended_at(self) -> float | None:
        """Returns when it ended, since the epoch.

        Its socket closes at the very moment of a kill.
        """
        if self.gone_at is None:
            return None
        closed_s = perf_counter() - self._disconnected_at if self.connection is None else inf
        return round(time.time() - min(closed_s, monotonic() - self.gone_at + _LOOK_EVERY_S), 3)

    @property
    def signal(self) -> int | None:
        """Returns the signal that has ended it, where that is known."""
        return self.facts.signal or self._killed_by or None

    @property
    def is_stopped(self) -> bool:
        return processes.is_stopped(self.pid)

    def global_step(self, step: int) -> int | None:
        offset = self.facts.global_offset
        return None if offset is None else step + offset

    def read_ring(self, start: int, size: int, slots: int, first: int, count: int) -> bytes:
        """Records are read rather than mapped, so that the rings take none of our memory."""
        assert self._memory_file is not None
        file, count = self._memory_file.number, max(count, 0)
        to_the_end = min(count, slots - first % slots)
        raw = os.pread(file, to_the_end * size, start + first % slots * size)
        return raw + os.pread(file, (count - to_the_end) * size, start)

    def send(self, message: messages.Message, file: int | None = None) -> None:
        """Sends a message.

        It keeps its place in line while the process is frozen. The file is closed afterwards.
        """
        with self._sending:
            self._outbox.append((message, None if file is None else Descriptor(file)))
        self._flush()

    def ask(self, kind: Callable[..., messages.Question], *arguments: Any) -> "Future[Any]":
        future: Future[Any] = Future()
        self._questions[number := next(self._numbers)] = future
        self.send(kind(number, *arguments))
        if self.connection is None:
            self._fail_questions()
        return future

    def call(self, answer: Any, timeout: float, kind: Any, *arguments: Any) -> Any:
        """Asks the job a question, and waits for the answer. `answer` is the type of the result."""
        try:
            return msgspec.convert(self.ask(kind, *arguments).result(timeout), answer)
        except TimeoutError:
            self.words[Word.CHORES_AT] = 0  # Its next step replaces a thread that is stuck.
            raise StepscopeError("it does not answer") from None

    def fail(self, why: str) -> None:
        self.event_log.warn(f"the monitor has given up on this process: {why}")
        self.finish()

    def finish(self) -> None:
        self.words[Word.MAY_EXIT], self.is_finished = 1, True

    def _tell(self) -> None:
        self.on_news()

    def _flush(self) -> None:
        with self._sending:
            while self._outbox and (connection := self.connection) is not None:
                message, file = self._outbox[0]
                if not connection.send(message, file.number if file else None):
                    return
                self._outbox.popleft()
                if isinstance(message, messages.Submit | messages.Configure):
                    self._last_sent[type(message)] = message
                if file is not None:
                    file.close()

    def _fail_questions(self) -> None:
        for number in list(self._questions):
            if (future := self._questions.pop(number, None)) is not None:
                future.set_exception(StepscopeError("the job has ended"))

    # On the main thread.

    def connect(self, hello: messages.Hello, connection: Connection, memory: int) -> None:
        self._page = memoryview(mmap.mmap(memory, shared_memory.RING_AT))
        self.words = shared_memory.words_in(self._page)
        earlier, self._memory_file = self._memory_file, Descriptor(memory)
        if earlier is not None:
            earlier.close()
        self.words[Word.MONITOR], self.connection = os.getpid(), connection
        self.take(hello.update)
        # What was on its way when the job closed its files is lost.
        for message in map(self._last_sent.get, (messages.Submit, messages.Configure)):
            is_known = isinstance(message, messages.Submit) and message.request.id in hello.requests
            if message is not None and not is_known:
                self.send(message)

    def disconnect(self) -> None:
        with self._sending:
            self.connection, self._disconnected_at = None, perf_counter()
        self._fail_questions()

    def take(self, message: messages.Update | messages.StoreAnswer) -> None:
        if isinstance(message, messages.Update):
            self._update(message)
        elif (future := self._questions.pop(message.number, None)) is None:
            return
        elif message.error is None:
            future.set_result(message.value)
        else:
            future.set_exception(StepscopeError(message.error))

    def _update(self, update: messages.Update) -> None:
        for event in update.events:
            if event not in self._recent_events:
                self._recent_events.append(event)
                if is_saved_for_a_url(event):
                    self.on_capture_for_a_url(event)
                else:
                    self.event_log.add(event)
        if update.serial > self._serial:
            if self.facts.driver == BACKWARD_PASSES != update.facts.driver:
                self.counted_since = round(time.time(), 3)
            update.facts.compiler = _without_secrets(update.facts.compiler)
            self.facts, self._serial = update.facts, update.serial
            self.context.identity = self.facts.identity
        for row in update.device_rows:
            if row not in self._recent_rows:
                self._recent_rows.append(row)
                self.device_rows.append(row)
        self.refusals += filter(None, [update.refusal])
        self.first_step = self.first_step or update.first_step
        self.on_news()

    @property
    def is_about_to_end(self) -> bool:
        is_recent = perf_counter() - self._disconnected_at < _COMES_BACK_WITHIN_S
        return self.gone_at is not None or (self.connection is None and is_recent)

    def open_the_gate(self) -> None:
        if self.exit_gate is not None:
            self.exit_gate.close()

    def look(self, *, had_sigterm: bool) -> None:
        """Beats, and sees whether the process has ended, and with what code."""
        self.words[Word.HEARTBEAT_AT] = now = perf_counter()
        self._flush()
        if self.gone_at is not None or (self.connection and now < self._looked_at + _LOOK_EVERY_S):
            return
        self._looked_at = now
        is_alive = self.started is not None and process_start(self.pid) == self.started
        has_code, code = shared_memory.EXIT_CODE.unpack_from(self._page, shared_memory.EXIT_CODE_AT)
        if is_alive and self.connection is None and not self.has_ended and self._has_execed():
            self.event_log.warn(_EXECED, loud=False)
            self.facts.state, is_alive = "exited", False
        # What it has sent is read first, unless a child of its own keeps the socket open.
        if (has_code or not is_alive) and (self.connection is None or self._was_gone):
            code = code if has_code else self._kernels_code.read()
            if not has_code and not had_sigterm and self.facts.state != "exited":
                self.note_whether_dismissed(code)
            self._note_the_end(code, had_sigterm)
        self._was_gone = not is_alive

    def _note_the_end(self, code: int | None, had_sigterm: bool) -> None:
        # A scheduler's SIGTERM reaches the monitor too, which tells where the kernel does not.
        if code is not None and code >= 0:
            self.exit_code, self.facts.state = code, "exited"
        elif self.facts.state != "exited":
            self._killed_by = (SIGTERM if had_sigterm else 0) if code is None else -code
        self.gone_at = monotonic()
        self.on_news()

    def _has_execed(self) -> bool:
        # Its map of memory tells at once. If that cannot be read, only time does.
        if (has_our_memory := processes.has_mapped(self.pid, "memfd:stepscope")) is not None:
            return not has_our_memory
        return perf_counter() - max(self._disconnected_at, self.ticked_at) > _COMES_BACK_WITHIN_S

    def close(self) -> None:
        self.open_the_gate()
        self._kernels_code.close()
        if self._memory_file is not None:
            self._memory_file.close()
        if self.started is not None and process_start(self.pid) != self.started:
            for folder in (self.workers_folder, self.request_folder):
                shutil.rmtree(folder, ignore_errors=True)


def _without_secrets(compiler: Compiler) -> Compiler:
    # torch's reasons quote the job's source and its values.
    return Compiler(
        tuple(replace(each, guard=redacted(each.guard)) for each in compiler.functions),
        tuple(replace(each, reason=redacted(each.reason)) for each in compiler.breaks),
    )


class LocalRun:
    """The processes of one run on this node, taken together."""

    def __init__(self, first: JobProcess, node: str) -> None:
        self.first, self.node = first, node
        self.processes: list[JobProcess] = []
        # What is logged here is about all of them, and one of them says it.
        self.event_log = EventLog(self._say, self._pass_on)
        its = first.context
        self.context = Context(its.identity, self.event_log, its.control, its.cwd, its.run)
        self.config_error: str | None = None
        self._events: deque[LogEvent] = deque(maxlen=20)

    def add(self, process: JobProcess) -> None:
        for event in list(self._events):
            process.event_log.add(event)
        self.processes.append(process)

    @property
    def living(self) -> list[JobProcess]:
        return [process for process in self.processes if not process.has_ended]

    @property
    def has_every_rank(self) -> bool:
        ranks = {process.context.identity.rank for process in self.processes}
        return len(ranks) >= self.context.identity.world_size

    @property
    def step(self) -> int:
        return max(process.step for process in self.living or self.processes)

    @property
    def quiet_s(self) -> float:
        return perf_counter() - max(process.ticked_at for process in self.processes)

    @property
    def fastest_step_s(self) -> float | None:
        known = (process.words[Word.FASTEST_STEP_S] for process in self.living)
        return min(filter(None, known), default=None)

    def _say(self, text: str) -> None:
        for process in self.living[:1]:
            process.event_log.say(text)

    def _pass_on(self) -> None:
        while self.event_log.pending:
            self._events.append(event := self.event_log.pending.popleft())
            for process in self.living:
                process.event_log.add(event)
