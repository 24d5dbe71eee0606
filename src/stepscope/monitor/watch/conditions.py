"""Adds to a rank's run log the facts that no stack shows."""

import os
import resource
import subprocess
from contextlib import suppress
from functools import lru_cache
from threading import Thread
from time import monotonic

from stepscope.host import resources
from stepscope.monitor.background import start_thread
from stepscope.monitor.devices import readings
from stepscope.monitor.job_process import JobProcess
from stepscope.monitor.stacks.samples import Samples
from stepscope.monitor.watch import neighbours
from stepscope.monitor.watch.gauges import Gauges
from stepscope.steps.shared_memory import Word
from stepscope.store.conditions import DeviceHealth, Gauge
from stepscope.store.run_log import Header, Period
from stepscope.store.step_facts import Work

_LIMITS = {"open files": resource.RLIMIT_NOFILE, "locked memory": resource.RLIMIT_MEMLOCK}
_ANSWERS_WITHIN_S, _GIT_ANSWERS_WITHIN_S = 0.5, 10.0
# Of the time, for a core.
_NOTABLE_WAIT = 0.05


class Conditions:
    def __init__(self, process: JobProcess, samples: Samples, header: Header) -> None:
        assert process.first_step is not None
        self._process, self._header, self._first_step = process, header, process.first_step
        self.gauges = Gauges(process, samples)
        self._counts = self._totals()
        self._work: Work | None = None
        self._optimizer_since = 0
        self._health: DeviceHealth | None = None
        self._reading: Thread | None = None
        if (device := self._first_step.device_address) is not None:
            readings.of_this_node().watch(process, device)

    def complete_header(self) -> None:
        self._header.compiler = self._process.facts.compiler
        self._header.first_work = self._process.facts.first_work

    def add_to(self, period: Period) -> None:
        period.gauges, totals = self._gauges_if_they_answer(), self._totals()
        period.counts = {n: t - self._counts[n] for n, t in totals.items() if n in self._counts}
        self._counts = totals
        if (work := self._process.facts.work) != self._work:
            period.work = self._work = work
        if self._first_step.device_address is not None:
            self._add_the_health(period)
        if (since := self._process.facts.newest_optimizer_since) > self._optimizer_since:
            period.new_optimizers, self._optimizer_since = [since], since
        seconds = period.end - period.start
        if period.cpu and (period.cpu.waiting or 0) > _NOTABLE_WAIT * seconds:
            period.neighbours = neighbours.of_this_node.of(self._process.pid, seconds)

    def _gauges_if_they_answer(self) -> dict[str, Gauge]:
        """A dead mount or a stuck driver can block these, just when a hang is to be told."""
        found: dict[str, Gauge] = {}
        if self._reading is None or not self._reading.is_alive():
            is_first = self._reading is None

            def read() -> None:
                found.update(self.gauges.read())
                if is_first:
                    settings = self._first_step.settings
                    settings.environment = settings.environment | self._surroundings()

            self._reading = start_thread(read, self._warn)
            self._reading.join(_ANSWERS_WITHIN_S)
        return dict(found)

    def _warn(self, why: str) -> None:
        self._process.event_log.warn(f"the job's resources are not followed: {why}", loud=False)

    def _add_the_health(self, period: Period) -> None:
        found = readings.of_this_node().latest(self._process)
        if isinstance(found, str):
            self._header.no_health = found
        elif found is not None and found is not self._health:
            period.health = self._health = found
            self._header.no_health = None
            if found.driver:
                self._first_step.settings.environment["driver"] = found.driver

    def _totals(self) -> dict[str, int]:
        process, identity, totals = self._process, self._process.context.identity, {}
        if process.words[Word.DEVICE_BYTES] >= 0:
            totals["allocator_retries"] = int(process.words[Word.ALLOCATOR_RETRIES])
        with suppress(OSError, ValueError, KeyError):
            totals |= resources.bytes_moved(process.pid)
        has_other_nodes = identity.world_size > identity.local_size
        return totals | (_traffic(int(monotonic())) if has_other_nodes else {})

    def _surroundings(self) -> dict[str, str]:
        hello, settings = self._process.hello, self._first_step.settings
        found = {"cores": str(settings.cores), "CPU quota": str(settings.quota_cores or "none")}
        with suppress(OSError):
            for name, kind in _LIMITS.items():
                limit = resource.prlimit(self._process.pid, kind)[0]
                found[f"limit of {name}"] = "none" if limit < 0 else str(limit)
        script = os.path.join(hello.launch.cwd, hello.script or "")
        if commit := _commit(os.path.dirname(script)):
            found["commit"] = commit
        return found


@lru_cache(1)
def _traffic(second: int) -> dict[str, int]:
    """Read once for all the ranks whose periods end together."""
    return resources.traffic()


@lru_cache(8)
def _commit(folder: str) -> str:
    with suppress(OSError, subprocess.SubprocessError):
        command = ["git", "-C", folder, "rev-parse", "--verify", "--short=12", "HEAD"]
        done = subprocess.run(
            command, input=b"", capture_output=True, timeout=_GIT_ANSWERS_WITHIN_S
        )
        return done.stdout.decode().strip()
    return ""
