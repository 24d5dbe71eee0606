"""The thread that samples the training thread of every rank, all through the run, at a low rate."""

import sys
import threading
from pathlib import Path
from time import monotonic, perf_counter, sleep, thread_time

from stepscope.base.guard import guarded
from stepscope.host.frames import Frames
from stepscope.monitor.background import start_thread
from stepscope.monitor.job_process import EARLY_S, JobProcess
from stepscope.monitor.stacks.samples import PERIOD_S, Samples

# The period grows so that all ranks together take at most this share of a core.
_MOST_CPU, _MORE_WHEN_ALONE, _MOST_CPU_OF_FEW = 0.0017, 0.019, 0.008
# So that there is an answer soon, it takes more for a while after the first step. In a job with
# roles, the samples are all that tells what most of its processes do.
_MOST_CPU_OF_RANKS_EARLY, _MOST_CPU_EARLY = 0.007, 0.06
# With Austin and the wake-ups, a sample costs about this many times what we can measure of it.
WITH_AUSTIN = 2.5
_USUAL_COST_S = 0.0004


class Sampler:
    def __init__(self) -> None:
        self._all: list[Samples] = []
        self._frames: dict[str, Frames] = {}
        self._changed = threading.Event()
        self._cost_s, self._first_step_at = _USUAL_COST_S, 0.0
        self._began = perf_counter()
        # Of one look at all those that have no agent.
        self.cost_of_outsiders_s = 0.0
        start_thread(self._run, lambda why: None)

    def add(self, process: JobProcess) -> Samples:
        """On any thread. Ranks run the same code, so they share its frames."""
        cwd, has_class_names = process.hello.launch.cwd, sys.version_info >= (3, 11)
        self._frames = {c: f for c, f in self._frames.items() if self._is_in_use(f)}
        frames = self._frames.setdefault(
            cwd, Frames(Path("/"), Path(cwd), has_class_names=has_class_names)
        )
        if process.hello.script is not None:
            frames.modules[process.hello.script] = "__main__"
        self._all.append(samples := Samples(process, frames, self._changed.set))
        return samples

    def wait_for_its_readers(self, seconds: float) -> None:
        """They would end with us anyway, but a container's first process may never reap them."""
        deadline = monotonic() + seconds
        while self._all and monotonic() < deadline:
            sleep(0.005)

    def _is_in_use(self, frames: Frames) -> bool:
        return any(samples.frames is frames for samples in list(self._all))

    def _run(self) -> None:
        while True:
            self._changed.clear()
            for samples in [each for each in list(self._all) if not each.is_on]:
                samples.close_readers()
                if samples.is_closed:
                    self._all.remove(samples)
            active = [each for each in list(self._all) if each.is_on]
            if (first := min(active, key=lambda each: each.due_at, default=None)) is None:
                self._changed.wait()
            elif not self._changed.wait(max(first.due_at - monotonic(), 0)):
                self._sample(first, len(active))

    def period_with_roles_s(self) -> float:
        """On any thread. All processes of such a job are looked at in the same moments."""
        is_early = perf_counter() < (self._first_step_at or self._began) + EARLY_S
        active = [each for each in list(self._all) if each.is_on]
        cost_s = len(active) * self._cost_s + self.cost_of_outsiders_s
        most_cpu = _MOST_CPU if any(each.is_one_of_many for each in active) else _MOST_CPU_OF_FEW
        return max(PERIOD_S, cost_s / (_MOST_CPU_EARLY if is_early else most_cpu))

    def _sample(self, samples: Samples, ranks: int) -> None:
        began = thread_time()
        self._first_step_at = self._first_step_at or samples.ticked_at
        # A rank that is alone may take as much as the whole monitor may with many.
        most_cpu = _MOST_CPU + _MORE_WHEN_ALONE / ranks**2
        if perf_counter() < (self._first_step_at or self._began) + EARLY_S:
            most_cpu = max(most_cpu, _MOST_CPU_OF_RANKS_EARLY)
        period_s = max(PERIOD_S, ranks * self._cost_s / most_cpu)
        with guarded(samples.give_up):
            samples.take(self.period_with_roles_s() if samples.has_roles else period_s, ranks)
        # Bounded, since the first sight of a stack costs far more than later ones.
        cost_s = WITH_AUSTIN * (thread_time() - began)
        cost_s = min(cost_s, max(2 * self._cost_s, 4 * _USUAL_COST_S * samples.has_roles))
        self._cost_s += (cost_s - self._cost_s) / 20
