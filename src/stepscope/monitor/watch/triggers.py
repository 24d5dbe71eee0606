"""Detects the changes in a rank's steps that raise an alarm or shape the next window."""

from collections import Counter, deque
from collections.abc import Iterable, Sequence
from math import exp, log, sqrt
from statistics import fmean, median, pstdev
from typing import NamedTuple

from stepscope import classify
from stepscope.classify import Activity, Origin
from stepscope.monitor.stacks.source import Frames
from stepscope.store.run_log import Stack
from stepscope.store.samples import Frame
from stepscope.store.stacks import frame_texts
from stepscope.store.step_log import SampledStack
from stepscope.util.wording import duration_us, size

# Pure detectors: numbers in, and a sentence out while something is wrong.


_FEWEST_SLOW = 9
_FEWEST_KNOWN, _MOST_KNOWN = 20, 1024
_BLOCK = 100
_LASTING = 3
# In logarithms of the odds. Chance reaches it about once in e to that power steps.
_EVIDENCE = 14
# Real noise comes in bursts, which this many steps in a row show.
_BURST = 24
_LONGEST_DOUBT = 300


class SlowdownDetector:
    """Page's cumulative sum test for a rise by the factor, on the logarithms of the step times.

    A lone long step, such as one with an evaluation, is left out, and the others are clipped. The
    sum also tells where the rise began, and the median since then must be near the factor.
    """

    def __init__(self, factor: float) -> None:
        self._rise = log(factor)
        self._known: deque[float] = deque(maxlen=_MOST_KNOWN)
        # The steps since the sum last was zero.
        self._in_doubt: list[float] = []
        self._sum = self._usual = self._expected = self._low = self._high = 0.0
        self._bar = self._long = float("inf")
        self._was_long = False
        self._until_refresh = 0

    def observe(self, wall_us: float) -> str | None:
        value, was_long = log(max(wall_us, 1)), self._was_long
        self._was_long = value > self._long
        if self._was_long and not was_long:
            return None
        self._in_doubt.append(value)
        self._sum = max(self._sum + self._clipped(value) - self._expected, 0)
        if self._sum > self._bar and len(self._in_doubt) >= _FEWEST_SLOW:
            # A slowdown of just the factor measures below it half the time.
            now, needed = median(self._in_doubt), self._usual + 0.7 * self._rise
            if now >= needed and median(self._in_doubt[-5:]) >= self._usual + self._rise / 2:
                return (
                    f"steps take {duration_us(exp(now))}, {exp(now - self._usual):.2f} times the "
                    f"usual {duration_us(exp(self._usual))}"
                )
        if not self._sum or len(self._in_doubt) > _LONGEST_DOUBT:
            self._known += self._in_doubt
            self._until_refresh -= len(self._in_doubt)
            self._sum, self._in_doubt = 0, []
            if self._until_refresh <= 0 and len(self._known) >= _FEWEST_KNOWN:
                self._refresh()
        return None

    def _clipped(self, value: float) -> float:
        return self._low if value < self._low else min(value, self._high)

    def _refresh(self) -> None:
        known = sorted(self._known)
        count, self._usual = len(known), known[len(known) // 2]
        # From the lower half, which no pause reaches, as a normal distribution would give it.
        spread = (self._usual - known[count // 6]) / 0.967
        self._low, self._high = self._usual - 2 * spread, self._usual + max(self._rise, 2 * spread)
        self._long = self._usual + 2 * self._rise + 3 * spread
        clipped = list(map(self._clipped, self._known))
        mean = fmean(clipped)
        shift = fmean(self._clipped(value + self._rise) for value in known) - mean
        bursts = [fmean(clipped[n : n + _BURST]) for n in range(0, count - _BURST + 1, _BURST)]
        noise = max(
            pstdev(clipped, mean),
            sqrt(_BURST) * pstdev(bursts) if len(bursts) > 5 else 0,
        )
        # Few known steps give the usual pace only roughly.
        unsure = 1 + _FEWEST_KNOWN / count
        self._expected = mean + shift / 2
        self._bar = max(
            _EVIDENCE * unsure * noise**2 / max(shift, 1e-9), 0.4 * _FEWEST_SLOW * shift
        )
        self._until_refresh = count // 4


class Drift:
    """Three blocks of a hundred steps in a row are slower than the best three ever were."""

    def __init__(self, factor: float) -> None:
        self._factor = factor
        self._block: list[float] = []
        self._medians: deque[float] = deque(maxlen=_LASTING)
        self._best = float("inf")
        self._verdict: str | None = None

    def observe(self, wall_us: float) -> str | None:
        self._block.append(wall_us)
        if len(self._block) == _BLOCK:
            self._medians.append(max(median(self._block), 1))
            self._block.clear()
            if len(self._medians) == _LASTING:
                self._judge()
        return self._verdict

    def _judge(self) -> None:
        self._best = min(self._best, max(self._medians))
        now = min(self._medians)
        self._verdict = None
        if now >= self._factor * self._best:
            self._verdict = (
                f"steps have drifted to {duration_us(now)}, {now / self._best:.2f} times the "
                f"earlier {duration_us(self._best)}"
            )


class MemoryGrowthDetector:
    """The floor of memory in use has risen by the factor, and not in one or two jumps."""

    def __init__(self, factor: float, what: str) -> None:
        self._factor, self._what = factor, what
        self._recent: deque[int] = deque(maxlen=_LASTING)
        self._lowest = self._level = float("inf")
        self._rises = 0

    def observe(self, used: int) -> str | None:
        self._recent.append(used)
        floor = min(self._recent)
        if len(self._recent) < _LASTING or not floor:
            return None
        if floor < self._lowest:
            self._lowest, self._level, self._rises = floor, floor, 0
        if floor - self._level >= (self._factor - 1) * self._lowest / 8:
            self._level, self._rises = floor, self._rises + 1
        if self._rises < _LASTING or floor < self._factor * self._lowest:
            return None
        return f"{self._what} memory has grown from {size(self._lowest)} to {size(floor)}"


WARM_UP_STEPS = 5


class Alarm(NamedTuple):
    kind: str
    step: int
    message: str


class Alarms:
    """Feeds the detectors that the config asks for. One lasting change raises one alarm."""

    def __init__(self, factors: dict[str, float]) -> None:
        self._factors = factors
        self._warm_up_left = WARM_UP_STEPS
        self._forget_pace()
        self._forget_memory()

    def _forget_pace(self) -> None:
        slowdown, drift = map(self._factors.get, ("slowdown", "drift"))
        self._pace: dict[str, SlowdownDetector | Drift] = {}
        if slowdown:
            self._pace["slowdown"] = SlowdownDetector(slowdown)
        if drift:
            self._pace["drift"] = Drift(drift)

    def _forget_memory(self) -> None:
        factor = self._factors.get("memory_growth")
        self._memory = (
            [MemoryGrowthDetector(factor, "host"), MemoryGrowthDetector(factor, "device")]
            if factor
            else []
        )

    def on_steps(self, steps: Iterable[tuple[int, int]]) -> Alarm | None:
        """Takes (step, wall time). What is over by the last of them is not worth a window."""
        steps = list(steps)
        skipped, self._warm_up_left = self._warm_up_left, max(self._warm_up_left - len(steps), 0)
        for kind, detector in self._pace.items():
            alarm, observe = None, detector.observe
            for step, wall_us in steps[skipped:]:
                message = observe(wall_us)
                alarm = None if message is None else alarm or Alarm(kind, step, message)
            if alarm is not None:
                self._forget_pace()
                return alarm
        return None

    def on_memory(self, step: int, host: int, device: int | None) -> Alarm | None:
        for detector, used in zip(self._memory, (host, device or 0), strict=False):
            if not self._warm_up_left and (message := detector.observe(used)):
                self._forget_memory()
                return Alarm("memory_growth", step, message)
        return None


_MOST_READINGS = 128
_SMALLEST_RISE = 4 << 20


class MemoryTrend:
    """Whether memory has been growing, so that a window should look for what holds it."""

    def __init__(self) -> None:
        self._readings: list[int] = []
        self._count, self._every = 0, 1

    def add(self, used: int) -> None:
        self._count += 1
        if self._count % self._every == 0:
            self._readings.append(used)
        if len(self._readings) == _MOST_READINGS:
            self._readings, self._every = self._readings[1::2], 2 * self._every

    @property
    def grows(self) -> bool:
        readings = self._readings
        if (quarter := len(readings) // 4) == 0:
            return False
        first, second, last = (min(readings[-n * quarter :][:quarter]) for n in (3, 2, 1))
        return first < second < last and last - first > _SMALLEST_RISE


_MOST_STACKS = 500
_MOST_PLACES = 5
_INNERMOST = 30


class Overrun:
    """Where a step that runs too long spends its time."""

    def __init__(self, step: int) -> None:
        self.step = step
        self._us: Counter[Stack] = Counter()

    def add(self, stack: Stack, us: int) -> None:
        if stack in self._us or len(self._us) < _MOST_STACKS:
            self._us[stack] += max(us, 1)

    def places(self) -> list[SampledStack]:
        by_text: Counter[tuple[str, ...]] = Counter()
        for stack, us in list(self._us.items()):
            by_text[tuple(frame_texts(stack)[-_INNERMOST:])] += us
        return [
            SampledStack(share=round(us / by_text.total(), 3), frames=list(frames))
            for frames, us in by_text.most_common(_MOST_PLACES)
        ]

    def owner(self, loop: Sequence[Frame]) -> tuple[Frame, float] | None:
        """Finds the function of the user's with most of it, and that share.

        A call beside training that runs the model, such as an evaluation, owns the model's time.
        """
        in_the_loop = set(map(classify.function_of, loop))
        by_line: Counter[Frame] = Counter()
        for stack, us in list(self._us.items()):
            outer = _own(classify.outside_the_model(stack))
            is_beside = outer and classify.function_of(outer[-1]) not in in_the_loop
            by_line.update(dict.fromkeys((outer if is_beside else _own(stack) or stack)[-1:], us))
        by_function: Counter[classify.Function] = Counter()
        for frame, us in by_line.items():
            by_function[classify.function_of(frame)] += us
        for function, us in by_function.most_common(1):
            line = next(f for f, _ in by_line.most_common() if classify.function_of(f) == function)
            return line, us / self._us.total()
        return None


def _own(stack: Stack) -> Stack:
    named = [(classify.origin(f), f) for f in stack if not classify.is_anonymous(f)]
    return tuple(f for origin, f in named if origin in (Origin.USER, Origin.PACKAGE))


_LOOKS_KEPT = 1000
# What was seen is forgotten when the pace has changed by this factor, but not more often than this.
_ANOTHER_PACE, _FEWEST_LOOKS = 1.3, 150
_TIMED = (Activity.BACKWARD, Activity.OPTIMIZER, Activity.LOADER)


class ModelShare:
    """How much of the time before backward is spent in the model.

    To time every module's call would slow the job, so this goes by the watch's stack samples.
    """

    def __init__(self, frames: Frames) -> None:
        self._frames = frames
        self._in_model: deque[bool] = deque(maxlen=_LOOKS_KEPT)
        self._waiting: deque[bool] = deque(maxlen=_LOOKS_KEPT // 3)
        self._pace_us: int | None = None

    def observe(self, stack: Stack) -> None:
        """Leaves out the phases that the probes time."""
        if (activity := classify.activity(stack)) not in _TIMED:
            self._in_model.append(activity is Activity.MODEL)
            line = self._frames.text(stack[-1]) if stack else ""
            self._waiting.append(classify.is_in_a_collective(stack, line))

    @property
    def waiting(self) -> float:
        """Returns the share of that time that goes to blocking calls of torch.distributed."""
        looks = list(self._waiting)
        return round(sum(looks) / len(looks), 3) if looks else 0.0

    def share(self, usual_us: int | None) -> float:
        """Returns the model's share of the time that no probe measures."""
        looks, self._pace_us = list(self._in_model), self._pace_us or usual_us
        ratio = usual_us / self._pace_us if usual_us and self._pace_us else 1
        if max(ratio, 1 / ratio) > _ANOTHER_PACE and len(looks) > _FEWEST_LOOKS:
            looks, self._pace_us = looks[-20:], usual_us
            self._in_model = deque(looks, maxlen=_LOOKS_KEPT)
        return sum(looks) / len(looks) if looks else 1.0
