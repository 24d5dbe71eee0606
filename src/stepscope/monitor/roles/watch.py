"""The one thread that watches all processes of the job that have no agent, however many."""

import dataclasses
import os
import select
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from time import monotonic, thread_time

from msgspec.structs import replace

from stepscope.config import loader
from stepscope.errors import StepscopeError
from stepscope.monitor.background import attempt, start_thread
from stepscope.monitor.process import EARLY_S, JobProcess, Watched, is_saved_for_a_url
from stepscope.monitor.roles.finder import Finder, FoundProcess
from stepscope.monitor.roles.process import AgentlessProcess, Readers, Sleeps
from stepscope.monitor.roles.requests import Requests
from stepscope.monitor.stacks import role_samples
from stepscope.monitor.stacks.sampler import WITH_AUSTIN, SamplerThread
from stepscope.monitor.stacks.source import Frames
from stepscope.monitor.status_reporter import HEARTBEAT_OF_MANY_S, HEARTBEAT_S, MIRRORED_WITHIN_S
from stepscope.monitor.writer import ControlWriter
from stepscope.procfs import processes
from stepscope.protocol import notes
from stepscope.protocol.context import EventLog
from stepscope.protocol.messages import Launch
from stepscope.store import role_log, stacks, status
from stepscope.store.control import ENDED, ControlFolder
from stepscope.store.files import daemon_folder, encode_document, read_snapshot, write_atomically
from stepscope.store.status import Status
from stepscope.util.guard import Backoff, guarded

# Those that end with the job keep their files, and so does one that has long been at work.
_OUTLIVED_BY_S, _MOST_LOG_BYTES = 5.0, 128 << 10
_FEWEST_KEPT, _FAILED_KEPT = 32, 8


class EndedWorkers:
    """Moves the files of workers that the job has outlived into two, which keep only the last ones.

    A job may start workers for every sample, and would otherwise leave files without end.
    """

    def __init__(self) -> None:
        self._waiting: deque[Watched] = deque()
        # With each one's role log.
        self._kept: list[tuple[Status, str]] = []
        self._run: str | None = None
        self._most_at_once = _FEWEST_KEPT

    def add(self, process: Watched) -> None:
        """Takes a worker in, once its last files are written."""
        if process.last_status is not None and process.last_status.start_up_run is not None:
            self._waiting.append(process)

    def gather(self, living: list[Watched]) -> None:
        self._most_at_once = max(self._most_at_once, len(living))
        # One in trouble may be so because of a worker, and the report then needs all of that.
        if not living or any(each.trouble for each in living):
            return
        due = []
        while self._waiting and monotonic() - (self._waiting[0].gone_at or 0) > _OUTLIVED_BY_S:
            process = self._waiting.popleft()
            if process.last_status and len(log := _role_log_of(process)) <= _MOST_LOG_BYTES:
                self._run = self._run or process.start_up_run
                self._kept.append((replace(process.last_status, kept_with=self._run), log))
                due.append(process)
        if due:
            self._write(due[0])
            living[0].ended_workers = self._run
        for process in due:
            name = stacks.file_name(
                process.start_up_run, process.context.identity.rank, "asked.json"
            )
            process.remove_files(_name_of_the_log(process), name)

    def _write(self, process: Watched) -> None:
        earlier, last = self._kept[: -self._most_at_once], self._kept[-self._most_at_once :]
        self._kept = [each for each in earlier if each[0].crash][-_FAILED_KEPT:] + last
        writer, name = ControlWriter(process.context), f"{self._run}{ENDED}"
        logs = role_log.EndedWorkerLogs(
            role_log.VERSION, {each.process: log for each, log in self._kept}
        )
        writer.write(role_log.FOLDER, partial(_write_the_logs, name, encode_document(logs)))
        statuses = status.NodeFile(status.VERSION, [each for each, _ in self._kept])
        writer.publish_node(name, encode_document(statuses))


def _write_the_logs(name: str, content: bytes, home: Path) -> None:
    write_atomically(home / role_log.FOLDER / name, content)


def _name_of_the_log(process: Watched) -> str:
    return role_log.file_name(process.context.identity.host, process.pid, process.started)


def _role_log_of(process: Watched) -> str:
    # It is cut just past the limit. One that has been rotated gives its older, full half.
    for suffix in (".1", ""):
        for home in process.context.control.homes:
            with suppress(OSError):
                path = home / (_name_of_the_log(process) + suffix)
                return read_snapshot(path, _MOST_LOG_BYTES).content.decode()
    return ""


_TURN_S, _HURRIED_TURN_S, _TURN_WITH_MANY_S = 0.5, 0.04, 2.0
# The search through /proc takes at most this share of a core.
_SEARCH_CPU, _SEARCH_EVERY_S = 0.0003, (0.5, 5.0)
_LOGS_IN_A_TURN, _LOG_EVERY_S = 8, 1.5
_MANY, _LATELY_S = 16, 60.0


class AgentlessWatch:
    def __init__(self, sampler: SamplerThread, on_found: Callable[[Watched], None]) -> None:
        self._sampler, self._on_found = sampler, on_found
        self._finder, self._readers, self._sleeps = Finder(), Readers(), Sleeps()
        self._agents: list[JobProcess] = []
        # Those of the agents and of the processes that have asked to be watched, by their pids.
        self._launches: dict[int, Launch] = {}
        self._all: dict[int, AgentlessProcess] = {}
        self._requests: Requests | None = None
        self._ended = EndedWorkers()
        self._arrived: deque[JobProcess] = deque()
        self._ended_at: deque[float] = deque(maxlen=10)
        self._flushed_at: dict[AgentlessProcess, float] = {}
        self._turn_at = self._search_at = self._look_at = self._beat_at = 0.0
        self._heartbeat_file: str | None = None
        self._thread: threading.Thread | None = None
        self._events, (self._woken, self._wake) = select.poll(), os.pipe()
        self._events.register(self._woken, select.POLLIN)
        self._by_handle: dict[int, AgentlessProcess] = {}
        self._is_ending = self._is_closed = self._has_had_company = False

    # On the main thread.

    @property
    def pids(self) -> list[int]:
        return [pid for pid, each in list(self._all.items()) if each.is_listed]

    def add(self, launch: Launch, agent: JobProcess | None = None) -> None:
        self._launches[launch.lineage[0]], self._is_ending = launch, False
        self._arrived += filter(None, [agent])
        self._has_had_company |= agent is not None
        self._thread = self._thread or start_thread(partial(self._run, launch), lambda why: None)

    def hurry(self) -> None:
        """Wakes the watch, since the last agent has ended and the others are about to."""
        self._is_ending = True
        os.write(self._wake, b"!")

    def close(self, within_s: float) -> None:
        self._is_closed = True
        os.write(self._wake, b"!")
        if self._thread is not None:
            self._thread.join(within_s)

    # On its own thread.

    def _run(self, launch: Launch) -> None:
        self._launch, self._control = launch, ControlFolder(launch.folder or daemon_folder())
        has_class_names = sys.version_info >= (3, 11)
        self._frames = Frames(Path("/"), Path(launch.cwd), has_class_names=has_class_names)
        with suppress(StepscopeError):
            if not loader.load(self._control.config).watch:
                self._arrived = deque(maxlen=0)
                return
        backoff = Backoff()
        while not self._is_closed:
            log = next((each.event_log for each in self._agents), EventLog())
            attempt(self._go_on, backoff, log)
            times = [self._turn_at, self._look_at if self._all else None]
            times.append(self._requests.due_at if self._requests else None)
            wait_s = min(filter(None, times), default=0) - monotonic()
            self._wait(_TURN_S if backoff.failures else max(wait_s, 0))
        for process in list(self._all.values()):
            with guarded(lambda why: None):
                # The second reading finds that its clock has stopped.
                if not process.has_ended() and not process.has_ended():
                    process.state, process.gone_at = status.UNWATCHED, monotonic()
                self._finish(process)
        self._beat([])

    def _wait(self, seconds: float) -> None:
        for file, _ in self._events.poll(1000 * seconds):
            if file == self._woken:
                os.read(file, 100)
            else:
                self._events.unregister(file)
                self._by_handle.pop(file).has_just_ended()
                self._turn_at = 0

    def _go_on(self) -> None:
        while self._arrived:
            self._agents.append(self._arrived.popleft())
        for agent in [each for each in self._agents if each.is_finished]:
            self._agents.remove(agent)
            self._ended.add(agent)
        if self._all and monotonic() >= self._look_at:
            self._look()
        if self._requests is not None:
            self._requests.go_on()
        if monotonic() >= self._turn_at or self._is_ending:
            is_hurried = self._is_ending or any(map(self._is_being_named, self._all.values()))
            are_many = len(self._all) > _MANY and any(each.is_one_of_many for each in self._agents)
            turn_s = _HURRIED_TURN_S if is_hurried else _TURN_WITH_MANY_S if are_many else _TURN_S
            self._turn_at = monotonic() + turn_s
            if monotonic() >= self._search_at and not self._is_ending:
                self._search()
            self._take_a_turn()
            if not self._all:
                self._turn_at = max(self._search_at, monotonic() + _TURN_S)

    def _is_being_named(self, process: AgentlessProcess) -> bool:
        return not process.is_named and not process.is_patient and process in self._readers

    def _search(self) -> None:
        began, agents = thread_time(), self._agents
        for pid in [pid for pid in list(self._launches) if processes.process_start(pid) is None]:
            del self._launches[pid]
        kin = frozenset(pid for each in list(self._launches.values()) for pid in each.lineage)
        watched: list[Watched] = [*agents, *self._all.values()]
        ray_jobs = frozenset(filter(None, (each.context.identity.ray_job for each in watched)))
        churn = sum(monotonic() - moment < _LATELY_S for moment in self._ended_at)
        found = self._finder.find(kin, ray_jobs, churn)
        shortest_s, longest_s = _SEARCH_EVERY_S
        rest_s = 0 if found else (thread_time() - began) / _SEARCH_CPU
        is_early = any(time.time() - each.since < EARLY_S for each in watched) or not watched
        self._search_at = monotonic() + min(
            max(rest_s / (10 if is_early else 1), shortest_s), longest_s
        )
        for each in found:
            with suppress(OSError, StepscopeError):  # It has ended, or another monitor has it.
                self._adopt(each)

    def _adopt(self, found: FoundProcess) -> None:
        if not notes.is_watched(found.pid) and not _is_a_loaders_worker(found):
            process = AgentlessProcess(found, self._launch, self._control, self._frames)
            self._all[found.pid] = process
            if (handle := process.ending_watch.handle) is not None:
                self._by_handle[handle] = process
                self._events.register(handle, select.POLLIN)

    def _look(self) -> None:
        began, cost_s = thread_time(), 0.0
        for process in self._all.values():
            self._look_at_one(process)
            began, took_s = thread_time(), thread_time() - began
            cost_s += took_s * (WITH_AUSTIN if process in self._readers else 1)
        usual_s = self._sampler.cost_of_outsiders_s
        # Bounded, since the first sight of a stack costs far more than later ones.
        self._sampler.cost_of_outsiders_s += (min(cost_s, 2 * usual_s + 0.002) - usual_s) / 10
        period_s = self._sampler.period_with_roles_s()
        self._look_at = monotonic() + role_samples.until_the_next_moment_s(period_s)

    def _look_at_one(self, process: AgentlessProcess) -> None:
        read = partial(self._readers.read, process) if process in self._readers else None
        with suppress(OSError, IndexError):  # It has just ended.
            process.look(read, self._sleeps)

    def _take_a_turn(self) -> None:
        with_an_agent = {each.pid for each in self._agents}
        for process in list(self._all.values()):
            if not process.is_named and process in self._readers:
                self._look_at_one(process)
            if process.is_a_helper or process.pid in with_an_agent:
                self._drop(process)
            elif process.has_ended():
                self._ended_at.append(monotonic())
                self._finish(process)
        named = [each for each in self._all.values() if each.is_named]
        watched: list[Watched] = [*self._agents, *named]
        parents = {pid for each in watched for pid in each.kin[1:]}
        for each in watched:
            each.starts_workers |= each.pid in parents
        listed = [each for each in named if self._list(each)]
        self._has_had_company |= len(listed) > 1
        for agent in self._agents:
            agent.has_many_workers = len(listed) > _MANY
        if listed:
            self._serve(listed)
        if not (self._requests and self._requests.due_at):
            self._readers.deal_out(self._all.values())
        self._ended.gather([*self._agents, *listed] if self._launches else [])
        if monotonic() >= self._beat_at:
            self._beat(listed)

    def _list(self, process: AgentlessProcess) -> bool:
        if process.only_launches:
            if process.is_listed:
                process.withdraw()
            return False
        if process not in self._flushed_at:
            self._control.create()
            self._flushed_at[process] = monotonic()
            self._on_found(process)
        self._publish(process)
        return True

    def _publish(self, process: AgentlessProcess) -> None:
        while process.event_log.pending:
            event = process.event_log.pending.popleft()
            if event.outcome and is_saved_for_a_url(event):
                if event.outcome in process.event_log.outcomes:
                    process.event_log.outcomes.remove(event.outcome)
                process.on_capture_for_a_url(event)
        process.publish_any_news()

    def _serve(self, listed: list[AgentlessProcess]) -> None:
        listed[0].roles.have_the_others_keep_one()
        for process in sorted(listed, key=self._flushed_at.__getitem__)[:_LOGS_IN_A_TURN]:
            if monotonic() - self._flushed_at[process] >= _LOG_EVERY_S:
                self._flushed_at[process] = monotonic()
                process.flush()
        context = dataclasses.replace(listed[0].context, event_log=EventLog())
        self._requests = self._requests or Requests(context, self._readers)
        self._requests.poll(listed, has_agents=bool(self._agents))

    def _beat(self, listed: list[AgentlessProcess]) -> None:
        # The file has the name of a run that is in it, so that it is cleaned away with that.
        self._beat_at = monotonic() + (HEARTBEAT_OF_MANY_S if len(listed) > _MANY else HEARTBEAT_S)
        earlier, self._heartbeat_file = self._heartbeat_file, None
        for first in listed[:1]:
            self._heartbeat_file = name = f"{first.start_up_run}-outsiders.json"
            document = status.NodeFile(status.VERSION, [each.describe() for each in listed])
            first.writer.publish_node(name, encode_document(document))
        for home in self._control.homes if earlier not in (None, self._heartbeat_file) else ():
            with suppress(OSError):
                os.unlink(f"{home}/{status.NODES}/{earlier}")

    def _finish(self, process: AgentlessProcess) -> None:
        # One that had no part in a job, and has ended well, leaves nothing behind.
        if self._requests is not None:
            self._requests.forget(process)
        ending = process.describe()
        has_news = self._has_had_company or ending.crash or ending.outcomes
        if process.is_listed and (has_news or ending.state == "dead"):
            process.flush()
            self._publish(process)
            process.copy_to_the_mirror(MIRRORED_WITHIN_S if process.trouble else 0.0)
            self._let_go(process)
            self._ended.add(process)
        else:
            process.roles.withdraw()
            self._drop(process)

    def _drop(self, process: AgentlessProcess) -> None:
        if process.is_listed:
            process.withdraw()
            self._beat_at = 0
        self._let_go(process)

    def _let_go(self, process: AgentlessProcess) -> None:
        del self._all[process.pid]
        self._flushed_at.pop(process, None)
        if self._requests is not None:
            self._requests.forget(process)
        self._readers.take_back(process)
        if (handle := process.ending_watch.handle) in self._by_handle:
            del self._by_handle[handle]
            self._events.unregister(handle)
        process.close()
        self._sampler.cost_of_outsiders_s *= bool(self._all)


def _is_a_loaders_worker(found: FoundProcess) -> bool:
    # Its stack would tell too, but at far more cost.
    with suppress(OSError):
        if processes.name(found.pid) == "pt_data_worker":
            return True
        folders = map(notes.workers_folder, found.above[:2])
        return any(os.path.exists(f"{folder}/{found.pid}") for folder in folders)
    return False
