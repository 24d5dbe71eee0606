"""All that the monitor does for one process that steps, on its run's thread."""

from dataclasses import replace
from math import ceil
from time import monotonic

from stepscope.config.loader import from_data
from stepscope.config.model import Config, Request
from stepscope.monitor.daemon import DaemonSource
from stepscope.monitor.process import JobProcess
from stepscope.monitor.watch import stall
from stepscope.monitor.watch.steps import StepTimes
from stepscope.monitor.watch.watcher import StackDumps, Vitals, Watcher
from stepscope.monitor.writer import ControlWriter
from stepscope.protocol import messages
from stepscope.protocol.shared_memory import Word
from stepscope.util.guard import Backoff

# Its pace and its health go by looks that are about this far apart, however much news there is.
_LOOK_EVERY_S, _WITH_MANY_EVERY_S = 0.2, 0.9


class Rank:
    def __init__(self, process: JobProcess, vitals: Vitals) -> None:
        self.process, self.vitals = process, vitals
        self.writer = ControlWriter(process.context)
        self.watcher = Watcher(process, vitals)
        self.stacks = StackDumps(process, self.watcher, self.writer)
        self.step_times = StepTimes()
        self.daemon: DaemonSource | None = None
        self.backoff = Backoff()
        # Those that an earlier monitor has passed on.
        self.known_requests = frozenset(process.hello.requests if process.hello.run else ())
        self.is_configured = process.hello.config is not None
        self._looked_at = 0.0
        if process.hello.config is not None:
            self.watcher.configure(from_data(process.hello.config))
        process.event_log.log(f"watching {process.context.control.config}")

    @property
    def is_served(self) -> bool:
        return self.process.gone_at is None and self.process.facts.state not in (
            "off",
            "exiting",
            "exited",
        )

    def configure(self, config: Config, request: str | None = None) -> None:
        self.is_configured = True
        self.watcher.configure(config)
        given = config.given
        self.process.send(
            messages.Configure(request, config.watch, given.get("device_time"), given)
        )

    def take(self, request: Request) -> None:
        if request.id in self.known_requests or not self.is_served:
            return
        why = request.opens and request.config.why_not_for(self.process.context.identity.role)
        if why:
            self.process.event_log.outcome(request.id, "ignored", why)
            request = replace(request, opens=False)
        if request.opens:  # First, since either message makes the job remember the request.
            self.submit(request)
        if request.trigger is not None or request.interjects:
            return
        self.configure(request.config, request.id)
        if request.opens:
            rank = self.process.context.identity.rank
            ours = request.start_step <= 0 or request.config.selects(rank)
            self.watcher.profiled.expect_elsewhere(None if ours else self._in_steps(request))

    def submit(self, request: Request) -> None:
        self.process.send(messages.Submit(request))

    def poll(self) -> None:
        process = self.process
        every_s = _WITH_MANY_EVERY_S if process.is_one_of_many else _LOOK_EVERY_S
        if process.has_ended or monotonic() - self._looked_at < every_s:
            return
        self._looked_at = monotonic()
        if process.facts.state == "off" and self.watcher.config.watch:
            self.watcher.configure(from_data({"watch": False}))
        self._measure_the_pace()
        self.watcher.poll()
        if self.is_served:
            self.stacks.poll()

    def stop(self) -> None:
        """Reads what is left, once the process has ended."""
        self.vitals.close()
        self.watcher.read_steps(last=True)
        if self.daemon is not None:
            self.daemon.close()
        self.stacks.close()
        if self.watcher.config.watch and (
            self.vitals.crash or self.process.facts.state != "exited"
        ):
            stall.save_cann_errors(self.process, self.writer)

    def _measure_the_pace(self) -> None:
        process, times, facts = self.process, self.step_times, self.process.facts
        step, ticked_at = process.step, process.ticked_at
        if step != process.step:  # A step has ended between the two readings.
            step, ticked_at = process.step, process.ticked_at
        profiling = facts.state not in ("idle", "waiting", "watching")
        if slower := times.sample(step, ticked_at, facts.windows_opened, profiling=profiling):
            process.event_log.warn(". ".join(filter(None, [slower, facts.after_a_window])))
        process.words[Word.STEP_S] = times.step_time or 0
        process.words[Word.USUAL_STEP_S] = times.usual_step_time or 0
        process.words[Word.FASTEST_STEP_S] = times.fastest_step_time or 0

    def _in_steps(self, request: Request) -> Request:
        config, step_s = request.config, self.step_times.fastest_step_time
        if not config.seconds or not step_s:
            return request
        steps = ceil(config.seconds / step_s)
        return replace(request, config=config.with_values(active=steps))
