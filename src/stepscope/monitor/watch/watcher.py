"""Watches one process: its health from its start on, then its steps, and its stacks in a hang."""

import os
import time
from collections import deque
from contextlib import suppress
from pathlib import Path
from time import perf_counter

import numpy as np
from msgspec.structs import replace

from stepscope import classify
from stepscope.config.loader import from_data
from stepscope.config.model import Config
from stepscope.monitor.background import start_thread
from stepscope.monitor.process import JobProcess
from stepscope.monitor.stacks import requests
from stepscope.monitor.stacks.requests import StackAnswers
from stepscope.monitor.stacks.sampler import SamplerThread, WindowWorkers
from stepscope.monitor.stacks.samples import StackSample
from stepscope.monitor.watch.role_log import RoleRecorder
from stepscope.monitor.watch.run_log import RunRecorder
from stepscope.monitor.watch.stall import Health, StallEvidence
from stepscope.monitor.watch.steps import ProfiledSteps, RingReader, StepBuffer, Steps, ValueReader
from stepscope.monitor.watch.triggers import Alarm, Alarms, MemoryTrend, ModelShare, Overrun
from stepscope.monitor.writer import ControlWriter
from stepscope.procfs.memory import resident_bytes
from stepscope.protocol import messages
from stepscope.protocol.shared_memory import SLOTS, VALUE_SLOTS, Word
from stepscope.store import stacks, status, trouble
from stepscope.store.files import append, encode_document, write_atomically
from stepscope.store.run_log import Stack
from stepscope.store.status import DEBUGGING, IDLE, SUSPENDED, WAITING_FOR_INPUT
from stepscope.store.step_log import PROFILED, RECENT, with_device_times
from stepscope.store.step_sources import BACKWARD_PASSES, DEVICE_COLUMNS
from stepscope.store.trouble import Crash, exit_with, shortened_stack
from stepscope.util.wording import duration, duration_us

_ROLE_LOG_EVERY_S, _ASK_FOR_A_CELLS_ERROR_S = 1.5, 2.0


class Vitals:
    """What is watched from a process's start-up to its end, and the status that tells of it."""

    def __init__(self, process: JobProcess, sampler: SamplerThread) -> None:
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
        """Tells whether it has stalled, but only once the evidence is saved, or a report would have
        to guess.
        """
        return self.health.stalled and self.evidence.is_saved

    @property
    def crash(self) -> Crash | None:
        process = self._process
        if process.facts.crash is None and process.exit_code and not process.facts.signal:
            return exit_with(process.exit_code, self._ended_at or time.time())
        return process.facts.crash and process.facts.crash.without_secrets()

    def _stack(self) -> Stack:
        # A server may do its work on any thread.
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


# A shorter overrun would get too few samples to tell where it was.
_SHORTEST_OVERRUN_S = 0.25
# A job reads the device's times only as it steps, so after this long they are not waited for.
_WAIT_FOR_THE_DEVICE_S = 3.0


class Watcher:
    def __init__(self, process: JobProcess, vitals: Vitals) -> None:
        self.process, self.vitals = process, vitals
        self.config = from_data({"watch": False})
        self.steps = StepBuffer(process.context.identity.rank)
        self.profiled = ProfiledSteps(process)
        self.alarms: deque[Alarm] = deque(maxlen=4)
        self._detectors = Alarms({})
        self._ring = RingReader(process)
        self.values = ValueReader(process)
        self._model = ModelShare(vitals.samples.frames)
        self._memory_trend = MemoryTrend()
        self._run_log: RunRecorder | None = None
        self._workers_bytes = 0
        self._overruns: deque[Overrun] = deque(maxlen=64)
        self._memory_at = 0.0
        if (earlier := self._ring.earlier_steps(RECENT)) is not None:
            no_rows = np.zeros((0, len(DEVICE_COLUMNS)), np.int64)
            self.steps.learn_the_pace(with_device_times(self._with_profiled(earlier), no_rows))
        vitals.samples.on_sample = self._observe

    def configure(self, config: Config) -> None:
        if config.trigger_factors != self.config.trigger_factors:
            self._detectors = Alarms(config.trigger_factors)
        if not config.watch:
            self.read_steps(last=True)
        self.config, samples = config, self.vitals.samples
        samples.start() if config.watch else samples.stop()
        if config.watch and self._run_log is None:
            self._run_log = RunRecorder(self.process, samples, self.steps)

    def poll(self) -> None:
        """Reads the steps if they are needed before the next heartbeat."""
        is_eager = self.steps.usual_us is None or self.config.trigger_factors
        if is_eager or self._ring.unread > SLOTS // 4 or self.values.unread > VALUE_SLOTS // 4:
            self.read_steps()

    def read_steps(self, *, last: bool = False) -> None:
        if not self.config.watch:
            return
        process, waiting = self.process, self.process.device_rows
        self.steps.add_device_times([waiting.popleft() for _ in range(len(waiting))])
        if (times := self._ring.new_steps(self._model.share(self.steps.usual_us))) is not None:
            self.steps.waiting_share = self._model.waiting
            self.steps.add(self._with_profiled(times), self._ring.last_ended)
        if (line := self.values.new_line(last=last)) is not None:
            self.steps.add_line(line)
        patience_s = _WAIT_FOR_THE_DEVICE_S + 3 * (self.steps.usual_us or 0) / 1e6
        paced = self.steps.take_paced(
            more_rows_come=bool(process.words[Word.TIMES_THE_DEVICE]),
            is_cut_off=last or perf_counter() - process.ticked_at > patience_s,
        )
        if len(paced):
            self._judge(paced)

    def _with_profiled(self, times: Steps) -> Steps:
        return np.column_stack((times, self.profiled.among(times[:, 0]))).astype(np.int64)

    def _judge(self, paced: Steps) -> None:
        profiled = paced[:, PROFILED] > 0
        plain = paced[~profiled]
        self._note_slow_steps(plain)
        self.steps.keep(paced)
        self.vitals.samples.overrun_after_s = self._limit_s()
        alarm = None
        if self.config.trigger_factors:
            alarm = self._detectors.on_steps(zip(*plain[:, :2].T.tolist(), strict=True))
        if perf_counter() - self._memory_at >= 1:
            alarm = self._read_memory(is_profiled=bool(profiled.any()), judge=not alarm) or alarm
        if alarm is not None:
            self.alarms.append(alarm)

    def write_run_log(self, writer: ControlWriter, *, last: bool) -> None:
        """Writes the run log. Call it after the step log, so that a later monitor need not read
        those steps again.
        """
        self._ring.mark_as_written()
        if self.config.watch and self._run_log is not None:
            memory = {n.removesuffix("_bytes"): b for n, b in self.steps.memory.items() if b}
            self._run_log.flush(writer, memory | {"workers": self._workers_bytes}, last=last)

    def _read_memory(self, *, is_profiled: bool, judge: bool) -> Alarm | None:
        process = self.process
        if not (host := resident_bytes(process.pid)):
            return None  # It has just died.
        device = None if (used := process.words[Word.DEVICE_BYTES]) < 0 else int(used)
        self._memory_at = perf_counter()
        self.steps.memory = {"host_bytes": host, "device_bytes": device}
        self._workers_bytes = sum(map(resident_bytes, process.facts.children))
        if is_profiled:
            return None
        host += self._workers_bytes
        self._memory_trend.add(host + (device or 0))
        piles_up = self._run_log is not None and self._run_log.conditions.gauges.grow
        process.words[Word.MEMORY_GROWS] = self._memory_trend.grows or piles_up
        return self._detectors.on_memory(process.step, host, device) if judge else None

    def _limit_s(self) -> float:
        if self.steps.usual_us is None:
            return float("inf")
        usual = max(self.steps.usual_us, self.steps.recurring_us) / 1e6
        return max(usual * self.config.slow_step_factor, usual + _SHORTEST_OVERRUN_S)

    def _note_slow_steps(self, steps: Steps) -> None:
        for step, wall_us in steps[steps[:, 1] > self._limit_s() * 1e6, :2].tolist():
            overrun = next((each for each in list(self._overruns) if each.step == step), None)
            message = f"took {duration_us(wall_us)}, against {duration_us(self.steps.usual_us)}"
            first, places = self.process.first_step, overrun.places() if overrun else []
            if overrun and (owner := overrun.owner(first.loop if first else ())):
                message += f"; {owner[1]:.0%} of the overrun in {classify.place(owner[0])}"
            self.steps.note("slow_step", step, message, wall_us=wall_us, places=places)

    # On the sampler's thread.

    def _observe(self, sample: StackSample) -> None:
        self._model.observe(sample.stack)
        process, usual_us = self.process, self.steps.usual_us
        if usual_us is None or sample.step != process.step:
            return
        over_us = 1e6 * (perf_counter() - process.ticked_at) - max(
            usual_us, self.steps.recurring_us
        )
        if over_us > 0:
            if not self._overruns or self._overruns[-1].step != sample.step:
                self._overruns.append(Overrun(process.step))
            self._overruns[-1].add(sample.stack, min(sample.us, int(over_us)))


_MOST_FROZEN_BYTES = 1 << 20
_UNCOUNTED_S, _UNCOUNTED_STEPS = 60.0, 50
_UNCOUNTED = (
    "after step {}, the job went on with backward passes or graphs, but no step was counted. If "
    "those are its steps, name the function that takes one in STEPSCOPE_STEP"
)


class StackDumps:
    """Writes a rank's stacks when it hangs, and gives it the file for a fatal signal's stack."""

    def __init__(self, process: JobProcess, watcher: Watcher, writer: ControlWriter) -> None:
        self._process, self._watcher, self._writer = process, watcher, writer
        self._answers = StackAnswers(process, watcher.vitals.samples, writer)
        self.answer = self._answers.answer
        watcher.vitals.evidence.also_save = self._write_hang
        self._hung_at: int | None = None
        self._froze_at: int | None = None
        self._frozen: Path | None = None
        self._tried_frozen = False
        self._work, self._worked_at = 0.0, 0.0
        self._said_uncounted = False

    def poll(self) -> None:
        config, vitals = self._watcher.config, self._watcher.vitals
        if not config.watch:
            vitals.health.stalled, vitals.health.pause = False, None
            return
        if not self._tried_frozen:
            self._tried_frozen = True
            self._writer.write(stacks.FOLDER, self._open_frozen)
        vitals.poll_the_health(self._watcher.steps.longest_s, config.hang_s)
        self._look_for_a_hang(config.hang_s)

    def close(self) -> None:
        if self._frozen is not None:
            with suppress(OSError):
                if self._frozen.read_bytes().count(b"\n") == 1:
                    self._frozen.unlink()

    def _look_for_a_hang(self, hang_s: float) -> None:
        # A job that runs backward or replays graphs is not hung.
        process, steps, now = self._process, self._watcher.steps, perf_counter()
        quiet_s = now - process.ticked_at if process.ticked_at else 0
        limit_s = max(hang_s, 2 * steps.recurring_us / 1e6)
        if (work := process.words[Word.WORK_AT]) != self._work:
            self._work, self._worked_at = work, now
            overdue_s = max(_UNCOUNTED_S, _UNCOUNTED_STEPS * (steps.usual_us or 0) / 1e6)
            if quiet_s > min(limit_s, overdue_s) and not self._said_uncounted:
                self._said_uncounted = True
                process.event_log.warn(_UNCOUNTED.format(process.step), loud=False)
        if self._watcher.vitals.health.pause in (IDLE, WAITING_FOR_INPUT, DEBUGGING, SUSPENDED):
            self._worked_at = now
        if min(quiet_s, now - self._worked_at) > limit_s and self._hung_at != process.step:
            self._report_hang(quiet_s)

    def _report_hang(self, quiet_s: float) -> None:
        process, samples = self._process, self._watcher.vitals.samples
        first, self._hung_at = self._hung_at is None, process.step
        start_thread(
            lambda: self._write_hang(requests.read_thread_stacks(process, samples)),
            lambda why: None,
        )
        self._watcher.steps.note("hang", process.step, f"no step for {duration(quiet_s)}")
        process.event_log.warn(
            f"no step for {duration(quiet_s)}, at step {process.step}. To see who waits for whom, "
            f"run: stepscope report {process.context.control.path}",
            loud=first,
        )

    def _write_hang(self, now: requests.ThreadStacks) -> None:
        process, path = self._process, self._frozen
        self._answers.write("hang.json", "hang", now)
        if not now.holds_the_gil or self._froze_at == process.step:
            return
        self._froze_at, message = process.step, "native code held the GIL for seconds"
        if path is not None and now.found.threads and path.stat().st_size < _MOST_FROZEN_BYTES:
            append(path, stacks.frozen_text([(t.training, t.frames) for t in now.found.threads]))
            message += f"; the stacks are in {path}"
        self._watcher.steps.note("hang", process.step, message)
        process.event_log.warn(message, loud=False)

    def _open_frozen(self, home: Path) -> None:
        context = self._process.context
        path = home / stacks.file_name(context.run, context.identity.rank, "frozen.txt")
        with suppress(FileExistsError):  # The job holds the one that an earlier monitor has made.
            write_atomically(path, stacks.FROZEN_HEADER, replace=False)
        # Nothing will close or flush it when it matters.
        descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_DSYNC | os.O_NONBLOCK)
        self._frozen = path
        self._process.send(messages.FatalFile(), descriptor)
