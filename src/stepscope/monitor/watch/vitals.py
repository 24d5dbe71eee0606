"""What is watched from a process's start-up to its end, and the status that tells of it."""

import os
import pwd
import time
from functools import cache
from time import perf_counter

from stepscope.host.memory import kill_count_files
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
from stepscope.store.trouble import Crash, KillCount, exit_with, kills_in, shortened_stack


@cache
def _owner() -> str:
    """A container's user may have no name."""
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return str(os.getuid())


class Vitals:
    def __init__(self, process: JobProcess, sampler: Sampler) -> None:
        self._process = process
        self.samples = sampler.add(process)
        self.health = Health(process, self.samples)
        self._writer = ControlWriter(process.context)
        self.evidence = StallEvidence(process, self.samples, self._writer, self.health)
        self.roles = RoleRecorder(process, self.samples, self._writer)
        self._window_workers = WindowWorkers(process, self.samples.workers)
        files = kill_count_files(process=str(process.pid))
        counts = ((file, kills_in(file)) for file in files)
        self._kills = next((KillCount(f, n) for f, n in counts if n is not None), None)
        self._ended_at: float | None = None
        # Of the last status that was made.
        self.trouble: str | None = None

    def poll(self) -> None:
        self._window_workers.poll()
        self.roles.flush(last=self._process.has_ended)
        while self._process.refusals:
            refusal = self._process.refusals.popleft()
            # Autograd's own threads have no Python stack.
            refusal.event.frames = refusal.event.frames or shortened_stack(self.samples.last_stack)
            self._writer.publish_evidence(trouble.OUT_OF_MEMORY, encode_document(refusal.event))
            if refusal.snapshot:
                self._writer.publish_evidence(trouble.SNAPSHOT, refusal.snapshot)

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
        if process.facts.crash is None and process.exit_code:
            return exit_with(process.exit_code, self._ended_at or time.time())
        return process.facts.crash

    def _stack(self) -> Stack:
        """A server may do its work on any thread."""
        look, is_a_server = self.samples.last_look, not self._process.facts.will_train
        return look.stack if look and is_a_server else self.samples.last_stack

    def status(self, state: str) -> status.Status:
        process, context, facts = self._process, self._process.context, self._process.facts
        identity, step, ticked_at = context.identity, process.step, process.ticked_at
        is_gone = process.gone_at is not None
        stepping = "training" if ticked_at else "starting"
        found = status.Status(
            version=status.VERSION,
            updated=time.time(),
            host=identity.host,
            pid=identity.pid,
            process_start=process.started,
            job=identity.job,
            run=context.run,
            rank=identity.rank,
            world_size=identity.world_size,
            mode="daemon" if process.hello.folder is None else "file",
            daemons={},
            state="dead" if is_gone and facts.state != "exited" else state,
            step=step,
            global_step=process.global_step(step),
            step_time_s=None,
            recent=None,
            driver=facts.driver,
            backend=facts.backend,
            close=facts.close,
            config_error=None,
            outcomes=list(process.event_log.outcomes),
            warnings=list(process.event_log.warnings),
            device=facts.device,
            health="stalled" if self.is_stalled else stepping,
            watched_from=round(process.hello.started, 3),
            last_step_at=round(time.time() - perf_counter() + ticked_at, 3) if ticked_at else None,
            stalled_after_s=round(self.health.limit_s, 1),
            runs_the_model=self.health.runs_the_model,
            stack=shortened_stack(self._stack()),
            crash=self.crash,
            kills=self._kills,
            monitor=None if is_gone else os.getpid(),
            sampling=self.samples.caveat,
            name=identity.known_as,
            owner=_owner(),
            role=identity.role,
            kin=status.Kin(
                ties=list(dict.fromkeys([*process.ties, *identity.ties])),
                peers=identity.peers,
                names_a_role=identity.names_a_role,
                starts_workers=identity.starts_workers,
                has_an_optimizer=facts.has_an_optimizer,
                command=identity.command,
                wants_alerts=bool(process.hello.alert_url),
            ),
            ended_at=process.ended_at,
            is_working=self.roles.is_working,
            makes_progress=self.roles.makes_progress,
            counted_since=process.counted_since,
            is_suspended=process.is_stopped,
            working_share=self.roles.working_share,
        )
        if found.state == "dead":
            status.count_kills(found)
        is_stalled = found.health == "stalled"
        self.trouble = (
            "ended" if found.crash or found.state == "dead" else "stalled" if is_stalled else None
        )
        return found
