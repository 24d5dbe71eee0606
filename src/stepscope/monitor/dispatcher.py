"""From the sources of requests to the ranks of one run on this node."""

from collections import deque
from dataclasses import replace
from functools import partial
from time import monotonic
from typing import Any

from stepscope.config.loader import from_data
from stepscope.config.model import AS_SOON_AS_POSSIBLE, Request
from stepscope.monitor.cluster import Coordinator, Message
from stepscope.monitor.daemon import DaemonSource
from stepscope.monitor.process import LocalRun
from stepscope.monitor.rank import Rank
from stepscope.monitor.requests import ConfigFile
from stepscope.monitor.stacks.requests import StackRequests
from stepscope.monitor.watch.watcher import Watcher
from stepscope.protocol.context import can_write

_PREFIX = "trigger-"
_NOT_FOR_TRIGGERS: tuple[str, ...] = (
    "repeat",
    "every",
    "is_rank",
    "rank_list",
    "role",
    "seconds",
    "out",
    "numerics",
    "save_tensors",
)


class AutoCapture:
    """From the watch's alarms to requests, with a cool-down and a cap."""

    def __init__(self, earlier_requests: list[str]) -> None:
        numbers = [each.removeprefix(_PREFIX) for each in earlier_requests if _PREFIX in each]
        self._taken = max(map(int, numbers), default=0)
        self._taken_at = float("-inf")

    def poll(self, watcher: Watcher) -> Request | None:
        if not watcher.alarms:
            return None
        alarm, config = watcher.alarms.popleft(), watcher.config
        why_not = self._why_not(config.triggers)
        message = f"{alarm.kind.replace('_', ' ')}: {alarm.message}"
        message += f" (no capture: {why_not})" if why_not else ""
        watcher.steps.note("trigger", alarm.step, message, trigger=alarm.kind)
        watcher.process.event_log.log(f"at step {alarm.step}, {message}", "WARNING")
        if why_not:
            return None
        options = {k: v for k, v in config.given.items() if k not in _NOT_FOR_TRIGGERS}
        # Ranks that notice the same thing come to the same id, and so to one capture.
        return Request(
            f"{_PREFIX}{self._taken + 1}",
            from_data(options | {"start_step": AS_SOON_AS_POSSIBLE}),
            "trigger",
            AS_SOON_AS_POSSIBLE,
            trigger=alarm._asdict() | {"rank": watcher.process.context.identity.rank},
        )

    def count(self) -> None:
        """Counts a triggered request, from this rank or another."""
        self._taken, self._taken_at = self._taken + 1, monotonic()

    def _why_not(self, triggers: dict[str, Any]) -> str | None:
        if self._taken >= triggers["max_captures"]:
            return f"max_captures is {triggers['max_captures']}"
        if monotonic() - self._taken_at < triggers["cooldown_s"]:
            return "within cooldown_s of the last"
        return None


_STACK_REQUESTS_EVERY_S = 0.9


class Dispatcher:
    def __init__(self, local: LocalRun, ranks: list[Rank], coordinator: Coordinator | None) -> None:
        self._local, self._ranks, self._coordinator = local, ranks, coordinator
        self._file = ConfigFile(local.context)
        self._auto = AutoCapture(local.first.hello.requests)
        self._stack_requests = StackRequests(local.context.control)
        self._stacks_read_at = 0.0
        # A monitor that has taken another's place finds the job past its launch.
        self._at_launch = local.first.hello.run is None
        # For a rank whose first step comes later.
        self._taken: deque[Request] = deque(maxlen=3)
        self._late: list[Rank] = []
        # Both are kept until they are dealt with, so that an error loses nothing.
        self._from_file: Request | None = None
        self._arrived: deque[Request | Message] = deque()

    def admit(self, rank: Rank) -> None:
        self._late.append(rank)

    def poll(self) -> None:
        while self._late:
            rank = self._late.pop()
            for request in self._taken:
                rank.take(request)
        if not any(rank.is_served for rank in self._ranks):
            return
        try:
            self._poll_the_file()
        finally:
            for rank in self._ranks:
                if not rank.is_configured:
                    rank.configure(from_data({}))
        for rank in self._ranks:
            if (alarm := self._auto.poll(rank.watcher)) and can_write(alarm, rank.process.context):
                self._offer(alarm)
        self._poll_for_stack_requests()
        self._take_arrivals()
        for rank in self._ranks:
            if rank.is_served and rank.process.hello.launch.folder is None:
                self._poll_the_daemon(rank)

    def _poll_the_file(self) -> None:
        self._from_file = self._from_file or self._file.poll()
        self._local.config_error = self._file.error
        if self._from_file is not None:
            self._offer(self._from_file, at_launch=self._at_launch)
        self._from_file, self._at_launch = None, False

    def _poll_for_stack_requests(self) -> None:
        if monotonic() - self._stacks_read_at >= _STACK_REQUESTS_EVERY_S:
            self._stacks_read_at = monotonic()
            if (asked := self._stack_requests.poll()) is not None:
                self._answer(asked)
                if self._coordinator is not None:
                    self._coordinator.ask_for_stacks(asked)

    def _take_arrivals(self) -> None:
        if self._coordinator is not None:
            # An alarm on another node is the one request that a shared folder does not show.
            has_triggers = any(rank.watcher.config.trigger_factors for rank in self._ranks)
            self._arrived += self._coordinator.receive(listen=has_triggers)
        while self._arrived:
            if isinstance(arrived := self._arrived[0], Request):
                self._take(arrived)
            else:
                self._answer(arrived["stacks"])
            self._arrived.popleft()

    def _answer(self, request: str) -> None:
        for rank in self._ranks:
            if not rank.process.has_ended:
                rank.stacks.answer(request)

    def _poll_the_daemon(self, rank: Rank) -> None:
        # It hands a request to each process that its operator has named, and to no other.
        if rank.daemon is None:
            coordinator = self._coordinator
            align = (lambda _: AS_SOON_AS_POSSIBLE) if coordinator is None else coordinator.align
            rank.daemon = DaemonSource(rank.process, align, partial(_asked_since, self._local))
        request = rank.daemon.poll()
        if request is not None and can_write(request, rank.process.context):
            rank.submit(request)

    def _offer(self, request: Request, *, at_launch: bool = False) -> None:
        if request.id in self._ranks[0].known_requests:
            return
        context = self._local.context
        if request.trigger is None and request.opens and not can_write(request, context):
            request = replace(request, opens=False)
        if self._coordinator is None:
            self._take(request)
        elif at_launch:
            self._take(self._coordinator.propose_at_launch(request))
        else:
            self._coordinator.propose(request)

    def _take(self, request: Request) -> None:
        if request.trigger is None:
            self._taken.append(request)
        elif request.id not in self._ranks[0].known_requests:
            self._auto.count()
        for rank in self._ranks:
            rank.take(request)


def _asked_since(local: LocalRun, moment: float) -> int:
    """Returns how many ranks on this node have had a request since that time."""
    outcomes = (list(process.event_log.outcomes) for process in local.processes)
    return sum(any(outcome.time >= moment for outcome in its) for its in outcomes)
