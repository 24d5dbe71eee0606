"""Watches a process from its first model, optimizer or process group until its first step.

Its rank may not be known yet, so it keeps to itself: its status has a file and a run's name of its
own, and readers join it with its job. If it ends well with no step, it leaves nothing behind.
"""

import os
import time
from pathlib import Path
from time import monotonic

from stepscope.agent.requests_without_steps import RequestsWithoutSteps
from stepscope.base import threads
from stepscope.base.environment import Mode
from stepscope.base.guard import guarded
from stepscope.base.signal_errors import ignoring
from stepscope.base.thread_states import current_stacks
from stepscope.config import loader
from stepscope.errors import StepscopeError
from stepscope.runtime.context import Context
from stepscope.runtime.event_log import EventLog
from stepscope.runtime.identity import identify, new_run_name
from stepscope.runtime.writer import ControlWriter
from stepscope.store import stacks, status
from stepscope.store.control import ControlFolder
from stepscope.store.files import encode_document, write_atomically
from stepscope.store.local import daemon_folder
from stepscope.watch.stack_requests import StackRequests
from stepscope.watch.stall_evidence import StallEvidence
from stepscope.watch.vitals import Vitals

_FIRST_AFTER_S, _POLL_S, _HEARTBEAT_S = 1.5, 0.5, 2.0
_LAST_WRITE_S = 2.0
# By then, most jobs that train have made their optimizer.
_SETTLED_S = 10.0
_WAITS_FOR_A_CHILD = ("multiprocessing.process", "subprocess", "torch.multiprocessing.spawn")


def _runs_a_model() -> bool:
    calls = (call for stack in current_stacks().values() for call in stack)
    return any(code.co_name in ("forward", "_call_impl") for code, _, _ in calls)


class StartUp:
    def __init__(self, mode: Mode, vitals: Vitals) -> None:
        self._mode, self._vitals = mode, vitals
        # What `init_process_group` was told, as a launcher's variables.
        self.told: dict[str, str] = {}
        control = ControlFolder(mode.folder or daemon_folder())
        # The agent tells of a folder's faults, once the process has proved to be a job.
        self._context = Context(
            identify(os.environ), EventLog(quiet=True), control, Path(mode.cwd), new_run_name()
        )
        self._writer = ControlWriter(self._context)
        self._name = f"status/{self._context.identity.name}.starting.json"
        self._ended, self._exiting = threads.Flag(), False
        self._wrote = False
        self.will_train = False
        self._requests = RequestsWithoutSteps(self._context, self._writer)
        vitals.sampler.start()
        self._thread = threads.Thread("stepscope-start-up", self._run)

    def hand_over(self) -> None:
        self._ended.set()

    def free_the_profiler(self) -> bool:
        capture = self._requests.close()
        return capture is None or capture.end("the job began to step")

    def forget(self) -> bool:
        """In the child of a fork. Returns whether the parent was using the profiler."""
        return self._requests.capture is not None and self._requests.capture.forget()

    def finish(self) -> None:
        if (capture := self._requests.close()) is not None:
            capture.finish()
        self._exiting = not self._ended.is_set()
        self._ended.set()
        self._thread.join(_LAST_WRITE_S)

    def _run(self) -> None:
        vitals = self._vitals
        with guarded(lambda why: None):
            if not self._ended.wait(_FIRST_AFTER_S):
                if not self._is_wanted():
                    vitals.sampler.stop()
                    return
                self._watch()
            leaves_news = vitals.endings.crash(exiting=True) or self._requests.capture
            if self._exiting and leaves_news and self._is_wanted():
                self._context.control.create()
                self._context.identity = identify(os.environ | self.told)
                self._publish("exited")
            elif self._wrote:
                self._withdraw()

    def _is_wanted(self) -> bool:
        with ignoring(StepscopeError):
            return loader.load(self._context.control.config).watch
        return True

    def _watch(self) -> None:
        context, vitals, beat_at = self._context, self._vitals, float("-inf")
        context.control.create()
        evidence = StallEvidence(context, self._writer, vitals.health)
        requests = StackRequests(context, self._writer)
        began, said, has_settled = monotonic(), None, False
        while True:
            context.identity = identify(os.environ | self.told)
            vitals.out_of_memory.attach()
            if self.will_train:  # A server may stand still for days.
                vitals.health.poll(None, float("inf"))
            if self._is_a_launcher():
                self._withdraw()
            else:
                evidence.poll()
                has_settled = has_settled or monotonic() - began > _SETTLED_S
                has_settled = has_settled or (self._requests.state == "waiting" and _runs_a_model())
                has_news = said != (said := (context.event_log.revision, self._requests.state))
                if has_news or monotonic() - beat_at >= _HEARTBEAT_S:
                    beat_at = monotonic()
                    self._publish(self._requests.state)
                requests.answer(requests.read())
                self._requests.poll(has_settled=has_settled)
            if self._ended.wait(_POLL_S):
                break
        evidence.close()

    def _is_a_launcher(self) -> bool:
        """It has made an optimizer, but waits for the processes that train."""
        stack = self._vitals.sampler.last_stack
        inner = [
            frame
            for frame in stack
            if frame.function.rpartition(".")[2] in ("join", "wait", "communicate")
        ]
        loads = any(frame.module.startswith("torch.utils.data") for frame in stack)
        return not loads and any(frame.module in _WAITS_FOR_A_CHILD for frame in inner)

    def _publish(self, state: str) -> None:
        context, identity = self._context, self._context.identity
        self._vitals.out_of_memory.write(context, self._writer)
        now = status.Status(
            version=status.VERSION,
            updated=time.time(),
            host=identity.host,
            pid=identity.pid,
            process_start=status.process_start(identity.pid),
            job=identity.job,
            run=context.run,
            rank=identity.rank,
            world_size=identity.world_size,
            mode="daemon" if self._mode.folder is None else "file",
            daemons={},
            state=state,
            step=0,
            global_step=None,
            step_time_s=None,
            recent=None,
            driver=None,
            backend=None,
            close=None,
            config_error=context.event_log.config_error,
            outcomes=list(context.event_log.outcomes),
            warnings=list(context.event_log.warnings),
            start_up_run=context.run,
            only_a_model=not self.will_train,
            **self._vitals.for_the_status(exiting=state == "exited"),
        )
        content, self._wrote = encode_document(now), True
        self._writer.write("status", lambda home: write_atomically(home / self._name, content))

    def _withdraw(self) -> None:
        wrote, self._wrote = self._wrote, False
        for home in self._context.control.homes if wrote else ():
            for path in (home / self._name, *home.glob(f"{stacks.FOLDER}/{self._context.run}-*")):
                with ignoring(OSError):
                    path.unlink()
