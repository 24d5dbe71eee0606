"""What is watched from a process's start-up to its end, and the status that tells of it."""

import time
from time import perf_counter

from msgspec.structs import replace

from stepscope.channel import messages
from stepscope.monitor.job_process import JobProcess
from stepscope.monitor.stacks.sampler import Sampler
from stepscope.monitor.stacks.window_workers import WindowWorkers
from stepscope.monitor.watch.health import Health
from stepscope.monitor.watch.role_recorder import RoleRecorder
from stepscope.monitor.watch.stall_evidence import StallEvidence
from stepscope.monitor.writer import ControlWriter
from stepscope.store import status, trouble
from stepscope.store.files import encode_document
from stepscope.store.run_log import Stack
from stepscope.store.status_record import IDLE
from stepscope.store.step_sources import BACKWARD_PASSES
from stepscope.store.trouble import Crash, exit_with, shortened_stack

_ROLE_LOG_EVERY_S, _ASK_FOR_A_CELLS_ERROR_S = 1.5, 2.0


class Vitals:
    def __init__(self, process: JobProcess, sampler: Sampler) -> None:
        self._process = process
        self.samples = sampler.add(process)
        self.health = Health(process, self.samples)
        self._writer = ControlWriter(process.context)
        self.evidence = StallEvidence(process, self.samples, self._writer, self.health)
        self.roles = RoleRecorder(process, self._writer)
        self._window_workers = WindowWorkers(process, self.samples.workers)
        self._flushed_at = 0.0
        self._ended_at: float | None = None
        self._idle_at = 0.0

    def poll_the_health(self, longest_step_s: float | None, hang_s: float) -> None:
        self.health.poll(longest_step_s, hang_s)
        if self._process.facts.will_train:
            self.evidence.poll()
        else:  # A server may stand still for days.
            self.health.stalled = False
        if self.health.pause == IDLE and perf_counter() - self._idle_at > _ASK_FOR_A_CELLS_ERROR_S:
            self._idle_at = perf_counter()
            self._process.send(messages.BetweenCells())

    def poll(self) -> None:
        self._window_workers.poll()
        if self._process.has_ended or time.time() - self._flushed_at >= _ROLE_LOG_EVERY_S:
            self._flush_the_role_log()
        while self._process.refusals:
            refusal = self._process.refusals.popleft()
            # Autograd's own threads have no Python stack.
            refusal.event.frames = refusal.event.frames or shortened_stack(self.samples.last_stack)
            self._writer.publish_evidence(trouble.OUT_OF_MEMORY, encode_document(refusal.event))
            if refusal.snapshot:
                self._writer.publish_evidence(trouble.SNAPSHOT, refusal.snapshot)

    def _flush_the_role_log(self) -> None:
        self._flushed_at, facts, samples = time.time(), self._process.facts, self.samples
        takes_no_steps = self._process.first_step is None and not facts.has_an_optimizer
        takes_no_steps |= facts.driver == BACKWARD_PASSES and facts.identity.is_a_worker
        is_its_own = samples.is_on and (takes_no_steps or facts.identity.names_a_role)
        if is_its_own:
            self.roles.have_the_others_keep_one()
        samples.has_roles = is_its_own or self.roles.is_in_use()
        if samples.has_roles:
            self.roles.add([samples.looks.popleft() for _ in range(len(samples.looks))])

    def close(self) -> None:
        self._ended_at = self._ended_at or time.time()
        self.samples.close()

    @property
    def is_stalled(self) -> bool:
        """Not before the evidence is saved, or a report would have to guess."""
        return self.health.stalled and self.evidence.is_saved

    @property
    def crash(self) -> Crash | None:
        process = self._process
        if process.facts.crash is None and process.exit_code and not process.facts.signal:
            return exit_with(process.exit_code, self._ended_at or time.time())
        return process.facts.crash and process.facts.crash.without_secrets()

    def _stack(self) -> Stack:
        """A server may do its work on any thread."""
        look, is_a_server = self.samples.last_look, not self._process.facts.will_train
        return look.stack if look and is_a_server else self.samples.last_stack

    def status(self, state: str) -> status.Status:
        process, facts, ticked_at = self._process, self._process.facts, self._process.ticked_at
        is_dead = process.gone_at is not None and facts.state != "exited"
        stepping = "training" if ticked_at else "starting"
        found = process.status("dead" if is_dead else state)
        found = replace(
            self.roles.added_to(found),
            global_step=process.global_step(found.step),
            driver=facts.driver,
            backend=facts.backend,
            close=facts.close,
            device=facts.device,
            health="stalled" if self.is_stalled else self.health.pause or stepping,
            pause=self.health.pause,
            progress_at=round(time.time() - self.health.still_s, 3),
            signal=process.signal,
            last_step_at=round(time.time() - perf_counter() + ticked_at, 3) if ticked_at else None,
            stalled_after_s=round(self.health.limit_s, 1),
            runs_the_model=self.health.runs_the_model,
            stack=shortened_stack(self._stack()),
            crash=self.crash,
            sampling=self.samples.caveat,
            ended_at=process.ended_at,
            counted_since=process.counted_since,
            is_suspended=process.is_stopped,
        )
        found.kin.has_an_optimizer = facts.has_an_optimizer
        return found
