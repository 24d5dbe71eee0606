"""From the sources of requests to the runner, on the control thread."""

from collections import deque
from dataclasses import replace
from math import ceil

from stepscope.agent.config_file import ConfigFile
from stepscope.capture import output_check
from stepscope.capture.runner import Runner
from stepscope.cluster.coordinator import Coordinator
from stepscope.cluster.node import Message
from stepscope.config.model import AS_SOON_AS_POSSIBLE, Config
from stepscope.config.request import Request
from stepscope.daemon.source import DaemonSource
from stepscope.runtime.context import Context
from stepscope.watch.auto_capture import AutoCapture
from stepscope.watch.stack_dumps import StackDumps
from stepscope.watch.watcher import Watcher


def can_write(request: Request, context: Context) -> bool:
    config = request.config
    if request.start_step == 0:
        return True
    if why := output_check.why_unwritable(context.prof_dir(config), config.disk_cap_mb):
        context.event_log.outcome(request.id, "refused", f"no window opens: {why}")
    return why is None


class Dispatcher:
    def __init__(
        self,
        context: Context,
        runner: Runner,
        coordinator: Coordinator | None,
        watcher: Watcher,
        stacks: StackDumps,
        *,
        daemon: bool,
    ) -> None:
        self._context = context
        self._runner = runner
        self._coordinator = coordinator
        self._watcher = watcher
        self._stacks = stacks
        self._file = ConfigFile(context)
        self._auto = AutoCapture(context, watcher)
        align = (lambda text: AS_SOON_AS_POSSIBLE) if coordinator is None else coordinator.align
        asked_since = (lambda time: 0) if coordinator is None else coordinator.asked_since
        self.daemon = DaemonSource(context, align, asked_since) if daemon else None
        self._at_launch = True
        # Both are kept until they are dealt with, so that an error loses nothing.
        self._from_file: Request | None = None
        self._arrived: deque[Request | Message] = deque()

    def poll(self) -> None:
        coordinator, at_launch = self._coordinator, self._at_launch
        leads = coordinator is None or coordinator.node.leads
        if self._from_file is None and (leads or at_launch):
            self._from_file = self._file.poll()
        if self._from_file is not None:
            self._offer(self._from_file, at_launch=at_launch)
        elif at_launch:
            self._watcher.configure(Config.model_validate({}))
        self._from_file, self._at_launch = None, False
        if (request := self._auto.poll()) and can_write(request, self._context):
            self._offer(request)
        if (asked := self._stacks.poll(leads=leads)) and coordinator is not None and leads:
            coordinator.node.send({"id": f"stacks-{asked}", "stacks": asked})
        self._arrived += [] if coordinator is None else coordinator.receive(self._runner.phase)
        while self._arrived:
            if isinstance(arrived := self._arrived[0], Request):
                self._take(arrived)
            elif "stacks" in arrived:
                self._stacks.answer(arrived["stacks"])
            self._arrived.popleft()
        # The daemon hands a request to each process that its operator has named, and to no other.
        request = None if self.daemon is None else self.daemon.poll(self._runner.state)
        if request is not None and can_write(request, self._context):
            self._runner.submit(request)

    def _offer(self, request: Request, *, at_launch: bool = False) -> None:
        if request.trigger is None and request.opens and not can_write(request, self._context):
            request = replace(request, opens=False)
        if self._coordinator is None:
            self._take(request)
        elif at_launch:
            self._take(self._coordinator.propose_at_launch(request))
        else:
            self._coordinator.propose(request)

    def _take(self, request: Request) -> None:
        if request.trigger is None:
            self._watcher.configure(request.config)
        else:
            self._auto.count()
        if request.opens:
            self._runner.submit(request)
        if request.opens and request.trigger is None:
            ours = request.start_step <= 0 or request.config.selects(self._context.identity.rank)
            self._context.profiled_steps.expect_elsewhere(None if ours else self._in_steps(request))

    def _in_steps(self, request: Request) -> Request:
        config, step_s = request.config, self._context.step_times.fastest_step_time
        if not config.seconds or not step_s:
            return request
        steps = ceil(config.seconds / step_s)
        return replace(request, config=config.model_copy(update={"active": steps}))

    def close(self) -> None:
        if self.daemon is not None:
            self.daemon.close()
