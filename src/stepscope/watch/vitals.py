"""What is watched from a process's start-up to its end, and what its status says of that."""

import time
from time import perf_counter
from typing import Any

from stepscope.base import host_memory
from stepscope.sampling.continuous import ContinuousSampler
from stepscope.steps.counter import counter
from stepscope.store.trouble import KillCount, kills_in, shortened_stack
from stepscope.watch.endings import Endings
from stepscope.watch.health import Health
from stepscope.watch.out_of_memory import OutOfMemoryObserver


class Vitals:
    def __init__(self) -> None:
        """On the training thread."""
        self.sampler = ContinuousSampler()
        self.health = Health(self.sampler)
        self.endings = Endings()
        self.out_of_memory = OutOfMemoryObserver(self.sampler)
        counts = ((file, kills_in(file)) for file in host_memory.kill_count_files())
        self._kills = next((KillCount(f, n) for f, n in counts if n is not None), None)

    def forget(self) -> None:
        """In the child of a fork."""
        self.sampler.forget()
        self.endings.close()
        self.out_of_memory.on = False

    def for_the_status(self, *, exiting: bool) -> dict[str, Any]:
        stepping = "training" if counter.ticked_at else "starting"
        quiet_s = perf_counter() - counter.ticked_at
        return {
            "health": "stalled" if self.health.stalled else stepping,
            "runs_the_model": self.health.runs_the_model,
            "watched_from": round(self.sampler.started, 3),
            "last_step_at": round(time.time() - quiet_s, 3) if counter.ticked_at else None,
            "stalled_after_s": round(self.health.limit_s, 1),
            "stack": shortened_stack(self.sampler.last_stack),
            "crash": self.endings.crash(exiting=exiting),
            "kills": self._kills,
        }
