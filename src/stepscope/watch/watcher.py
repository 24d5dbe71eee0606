"""The watch's own thread. It touches no folder, so that nothing can hold it up."""

import threading
from collections import deque
from contextlib import ExitStack
from time import perf_counter

import numpy as np

from stepscope.backends import python_hook
from stepscope.backends.registry import current_backend
from stepscope.base.backoff import Backoff
from stepscope.base.guard import guarded
from stepscope.base.host_memory import resident_bytes, worker_pids
from stepscope.base.signal_errors import ignoring
from stepscope.base.thread_states import FRAMES_CAN_BE_READ
from stepscope.base.threads import Thread
from stepscope.base.units import duration_us
from stepscope.config.model import Config
from stepscope.runtime.context import Context
from stepscope.runtime.memory_trend import memory_trend
from stepscope.steps.counter import counter
from stepscope.steps.meter import SLOTS, meter
from stepscope.watch import gil_watchdog, probes
from stepscope.watch.device_times import DeviceTimes
from stepscope.watch.model_share import ModelShare
from stepscope.watch.overrun import Overrun
from stepscope.watch.ring import RingReader, Steps
from stepscope.watch.run_recorder import RunRecorder
from stepscope.watch.step_buffer import StepBuffer
from stepscope.watch.triggers import Alarm, Alarms
from stepscope.watch.vitals import Vitals

# A shorter overrun is not sampled: waking up to look for it would cost more than idling may.
_SHORTEST_OVERRUN_S = 0.25
_READ_EVERY_S = 1.9
_LONGEST_SLEEP_S = 1.0
_FROZEN_AFTER_S = 10.0


class Watcher:
    def __init__(self, context: Context, vitals: Vitals) -> None:
        """On the training thread, whose device is the job's."""
        self._context = context
        self._device_memory = current_backend().memory_gauge()
        self._device_times: DeviceTimes | None = None
        meter.thread = threading.get_ident()
        self.config = Config.model_validate({"watch": False})
        self.steps = StepBuffer(context.identity.rank)
        self.alarms: deque[Alarm] = deque(maxlen=4)
        self.frozen_file: int | None = None
        self.freezes = 0
        self._watchdog: gil_watchdog.GilWatchdog | None = None
        self._has_watchdog = False
        with guarded(
            lambda why: context.event_log.warn(f"no stacks under the GIL: {why}", loud=False)
        ):
            gil_watchdog.get_ready()
            self._has_watchdog = True
        self._detectors = Alarms(self.config.triggers)
        self._probes = ExitStack()
        self._ring = RingReader()
        self._model = ModelShare()
        self.vitals, vitals.sampler.on_sample = vitals, self._model.observe
        vitals.out_of_memory.attach()
        self.workers_bytes = 0
        self.run_log = RunRecorder(context, vitals.sampler, self.steps.unsummed)
        self._overruns: deque[Overrun] = deque(maxlen=16)
        self._read_at = self._memory_at = 0.0
        self._read_up_to = 0
        self._thread: Thread | None = None
        self._stop = threading.Lock()

    # On the control thread.

    def configure(self, config: Config) -> None:
        if config.triggers.factors != self.config.triggers.factors:
            self._detectors = Alarms(config.triggers)
        self.config, self.vitals.out_of_memory.on = config, config.watch
        if not config.watch:
            self.stop()
        elif self._thread is None:
            self._probes.close()
            probes.install(self._probes)
            self._ring = RingReader()
            self._stop.acquire(blocking=False)
            self.vitals.sampler.start()
            self._thread = Thread("stepscope-watch", self._run)
        backend = current_backend()
        if config.watch and config.device_time and backend.runtime is not None:
            warn = self._context.event_log.warn
            meter.device = self._device_times = self._device_times or DeviceTimes(backend, warn)
        else:
            meter.device = None
            self.steps.forget_device_times()

    def stop(self) -> None:
        self.vitals.sampler.stop()
        thread, self._thread = self._thread, None
        if thread is not None:
            self._stop.release()
            thread.join()
            with ignoring(RuntimeError):
                self._stop.release()

    def forget(self) -> None:
        """In the child of a fork."""
        self._probes.close()

    # On its own thread.

    def _run(self) -> None:
        backoff, running = Backoff(), True
        with self._probes:
            while running:
                sleep_s = None
                with guarded(self._warn):
                    sleep_s = self._turn()
                    backoff.succeeded()
                if sleep_s is None:
                    backoff.failed()
                    self._stop_watchdog()  # It would take the long sleep for a held GIL.
                running = not self._stop.acquire(timeout=sleep_s or backoff.wait_s)
            self._stop_watchdog()
            with guarded(self._warn):
                self._read()

    def _warn(self, why: str) -> None:
        self._context.event_log.warn(f"the step watch failed: {why}. Trying again.")

    def _stop_watchdog(self) -> None:
        watchdog, self._watchdog = self._watchdog, None
        if watchdog is not None:
            watchdog.stop()

    def _count_freeze(self) -> None:
        self.freezes += 1

    def _turn(self) -> float:
        """Returns how long to sleep."""
        python_hook.leave_trace()
        now, config, usual_us = perf_counter(), self.config, self.steps.usual_us
        frozen_after = min(config.hang_s, _FROZEN_AFTER_S)
        if self._watchdog is None and self._has_watchdog and self.frozen_file is not None:
            self._watchdog = gil_watchdog.GilWatchdog(self.frozen_file, self._count_freeze)
        if self._watchdog is not None:
            self._watchdog.beat(frozen_after)
        eager = usual_us is None or bool(config.triggers.factors)
        unread = meter.written - self._read_up_to
        if unread and (eager or now - self._read_at > _READ_EVERY_S or unread > SLOTS // 4):
            self._read()
        longest = min(_SHORTEST_OVERRUN_S if eager else _LONGEST_SLEEP_S, frozen_after / 4)
        step, due_in = counter.count, counter.ticked_at + self._limit_s() - now
        if not FRAMES_CAN_BE_READ or self._context.profiled_steps.covers(step):
            return longest
        if due_in > 0 or not meter.written:
            return min(abs(due_in), longest)
        if not self._overruns or self._overruns[-1].step != step:
            self._read()
            self._overruns.append(Overrun(step))
        return min(self._overruns[-1].sample(meter.thread), longest)

    def _limit_s(self) -> float:
        if self.steps.usual_us is None:
            return float("inf")
        usual = max(self.steps.usual_us, self.steps.recurring_us) / 1e6
        return max(usual * self.config.slow_step_factor, usual + _SHORTEST_OVERRUN_S)

    def _read(self) -> None:
        self._read_at, self._read_up_to = perf_counter(), meter.written
        if (times := self._ring.new_steps(self._model.share(self.steps.usual_us))) is None:
            return
        profiled = self._context.profiled_steps.among(times[:, 0])
        plain = times[~profiled] if profiled.any() else times
        self._note_slow_steps(plain)
        self.steps.waiting_share = self._model.waiting
        self.steps.add(np.column_stack((times, profiled)), self._ring.last_ended)
        if (timed := self._device_times) is not None and meter.device is not None:
            rows = [timed.finished.popleft() for _ in range(len(timed.finished))]
            self.steps.add_device_times(rows)
        alarm = None
        if self.config.triggers.factors:
            alarm = self._detectors.on_steps(zip(*plain[:, :2].T.tolist(), strict=True))
        if self._read_at - self._memory_at >= 1:
            self._memory_at, host, device = self._read_at, resident_bytes(), self._device_memory()
            self.steps.memory = {"host_bytes": host, "device_bytes": device}
            self.workers_bytes = sum(map(resident_bytes, worker_pids()))
            if not profiled.any():
                memory_trend.add(host + (device or 0) + self.workers_bytes)
                host += self.workers_bytes
                alarm = alarm or self._detectors.on_memory(counter.count, host, device)
        if alarm is not None:
            self.alarms.append(alarm)

    def _note_slow_steps(self, steps: Steps) -> None:
        for step, wall_us in steps[steps[:, 1] > self._limit_s() * 1e6, :2].tolist():
            places = next((o.places() for o in self._overruns if o.step == step), [])
            message = f"took {duration_us(wall_us)}, against {duration_us(self.steps.usual_us)}"
            if places and places[0]["frames"]:
                message += f"; {places[0]['share']:.0%} of the overrun in {places[0]['frames'][-1]}"
            self.steps.note("slow_step", step, message, wall_us=wall_us, places=places)
