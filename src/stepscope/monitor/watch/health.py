"""Why a process takes no step. It is stalled if it has no reason, and shows no progress."""

from time import perf_counter

from stepscope import classify
from stepscope.base import processes
from stepscope.classify import Activity, Stack
from stepscope.host import blocking
from stepscope.monitor.job_process import JobProcess
from stepscope.monitor.stacks.samples import Samples
from stepscope.monitor.watch.progress import NO_WORK, Progress, Sign, Work
from stepscope.steps.shared_memory import Word
from stepscope.store.status_record import (
    BUSY,
    DEBUGGING,
    IDLE,
    STARTING_WORKERS,
    SUSPENDED,
    WAITING,
    WAITING_FOR_INPUT,
)

_SHORTEST_S, _WITH_NO_PACE_S = 3.0, 10.0
_STEPS, _PAUSES = 3, 2
_NOTED_FROM_S = 1.0
# After such a gap between two looks, the monitor was suspended itself, and likely with the job.
_NOT_LOOKING_S = 6.0
_MOST_PLACES = 2000
_BY_THE_KERNELS_STATE = {"T": SUSPENDED, "t": DEBUGGING}


class Health:
    def __init__(self, process: JobProcess, samples: Samples) -> None:
        self._process, self._samples = process, samples
        self.progress = Progress(process, samples)
        # The last sure sign of progress, the last of any kind, and the last in the model.
        self._began = self._moved_at = self._stirred_at = self._polled_at = perf_counter()
        self._in_model_at = float("-inf")
        self._ticked_at, self._marks, self._work = 0.0, (0.0, 0.0), NO_WORK
        # The longest standstill that each stack has come out of, and those of the present pause.
        self._pauses_s: dict[int, float] = {}
        self._places: set[int] = set()
        self._longest_still_s = 0.0
        # True from the usual limit on, and `stalled` only where nothing explains that.
        self.overdue = self.stalled = False
        self.pause: str | None = None
        # The evidence of a stall has shown a wait for a lock.
        self.waits_for_a_lock = False
        self._limit_s = _WITH_NO_PACE_S
        # In a pause, such as an evaluation, that other roles may be waiting out.
        self.runs_the_model = False

    @property
    def quiet_s(self) -> float:
        return perf_counter() - (self._process.ticked_at or self._began)

    @property
    def still_s(self) -> float:
        return perf_counter() - max(self._process.ticked_at, self._stirred_at)

    @property
    def limit_s(self) -> float:
        """From the last step."""
        return self.quiet_s - self.still_s + self._limit_s

    def poll(self, longest_step_s: float | None, hang_s: float) -> None:
        now, stack, ticked_at = perf_counter(), self._samples.last_stack, self._process.ticked_at
        if ticked_at != self._ticked_at:
            self._learn(ticked_at)
        if now - self._polled_at > _NOT_LOOKING_S and not self.stalled:
            self._moved_at = self._stirred_at = now
        self._polled_at, usual_s = now, _WITH_NO_PACE_S
        if longest_step_s is not None:
            usual_s = max(_SHORTEST_S, _STEPS * longest_step_s)
        person = self._awaited_person(stack) if self.quiet_s > _NOTED_FROM_S else None
        if person is None and self.quiet_s > max(_NOTED_FROM_S, usual_s / 3):
            self._follow_the_work(hang_s)
            if len(self._places) < _MOST_PLACES:
                self._places.add(hash(stack))
        elif person is not None:
            # The others may hang on a rank that is suspended alone, and its evidence tells that.
            self._stirred_at, self._moved_at = now, self._moved_at if person == SUSPENDED else now
        known_s = max((self._pauses_s.get(place, 0) for place in self._places), default=0)
        self._limit_s = max(usual_s, _PAUSES * known_s + _SHORTEST_S * bool(known_s))
        if not ticked_at and not self.waits_for_a_lock:  # A start-up has no pace to go by.
            self._limit_s = max(self._limit_s, hang_s - (self._stirred_at - self._moved_at))
        self.runs_the_model = now - self._in_model_at < min(usual_s, self.quiet_s)
        self.overdue = min(self.quiet_s, now - self._moved_at) > usual_s
        self.stalled = self.overdue and self.still_s > self._limit_s
        self.pause = person or (None if self.stalled else self._other_pause(stack, usual_s))

    def _awaited_person(self, stack: Stack) -> str | None:
        """To stop a job that hangs does not end its hang."""
        process, state = self._process, processes.state(self._process.thread)
        if state in _BY_THE_KERNELS_STATE:
            return None if self.stalled else _BY_THE_KERNELS_STATE[state]
        if classify.is_in_a_debugger(stack):
            return DEBUGGING
        if classify.is_idle(stack):
            return IDLE
        if state != "S" or classify.activity(stack) is Activity.LOADER:
            return None
        if not stack:  # Python's own prompt has no frame.
            is_at_the_prompt = self._samples.count and process.hello.is_interactive
            return IDLE if is_at_the_prompt else None
        prompts = classify.prompts(stack, self._samples.frames.text(stack[-1]))
        reads = prompts or blocking.reads_standard_input(process.pid, process.thread)
        return WAITING_FOR_INPUT if reads else None

    def _follow_the_work(self, hang_s: float) -> None:
        now, words, work = perf_counter(), self._process.words, self.progress.look()
        marks, self._marks = self._marks, (words[Word.BATCH_AT], words[Word.WORK_AT])
        if marks != self._marks and not work.is_the_models:
            work = Work(Sign.SURE)
        if work.sign is Sign.SURE or (
            work.sign and min(self.quiet_s, now - self._moved_at) < hang_s
        ):
            self._longest_still_s = max(self._longest_still_s, self.still_s)
            self._work, self._stirred_at = work, now
            self._moved_at = now if work.sign is Sign.SURE else self._moved_at
            self._in_model_at = now if work.is_the_models else self._in_model_at

    def _other_pause(self, stack: Stack, usual_s: float) -> str | None:
        if self.quiet_s <= usual_s:
            return None
        if self._process.ticked_at:
            return self._work.pause if self.still_s <= usual_s else BUSY
        if self.still_s <= usual_s:
            return STARTING_WORKERS if self._work.pause == STARTING_WORKERS else None
        # On a device, the first collective also sets up the links, which may take minutes. A job
        # may use one until its optimizer shows otherwise.
        facts = self._process.facts
        is_on_the_cpu = facts.device == "CPU" and facts.has_an_optimizer
        is_for_ranks = is_on_the_cpu and classify.may_wait_for_ranks(stack)
        return WAITING if is_for_ranks and self._process.context.identity.world_size > 1 else None

    def _learn(self, ticked_at: float) -> None:
        still_s = ticked_at - max(self._ticked_at or ticked_at, self._stirred_at)
        if len(self._pauses_s) > _MOST_PLACES:
            self._pauses_s.clear()
        longest_s = max(still_s, self._longest_still_s) if self._ticked_at else 0
        for place in self._places:
            self._pauses_s[place] = max(self._pauses_s.get(place, 0), longest_s)
        self._ticked_at, self._places, self._longest_still_s = ticked_at, set(), 0.0
        self._work, self.waits_for_a_lock = NO_WORK, False
        self.progress.begin()
