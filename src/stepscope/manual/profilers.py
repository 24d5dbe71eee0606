"""The action profilers: how long each named action takes, and in which functions."""

import io
import os
import pstats
import struct
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple, TypeVar

import numpy as np

from stepscope.errors import describe
from stepscope.job.backends import marks, profile_hook, user_profiler
from stepscope.job.backends.profile_hook import SharedProfile
from stepscope.protocol.identity import identify
from stepscope.util.stderr import printable, say
from stepscope.util.wording import duration

# What all action profilers share.


T = TypeVar("T")


class BaseProfiler(ABC):
    """Subclass it with `start` and `stop`, and `summary` if there is something to tell."""

    @abstractmethod
    def start(self, action_name: str) -> None:
        """Begins an action."""

    @abstractmethod
    def stop(self, action_name: str) -> None:
        """Ends an action."""

    @contextmanager
    def profile(self, action_name: str) -> Iterator[str]:
        self.start(action_name)
        try:
            yield action_name
        finally:
            self.stop(action_name)

    def profile_iterable(self, iterable: Iterable[T], action_name: str) -> Iterator[T]:
        """Times the wait for each item, and not what the caller does with it."""
        iterator = iter(iterable)
        while True:
            finish = self.stop
            self.start(action_name)
            try:
                item = next(iterator)
            except StopIteration:
                finish = self._cancel
                return
            finally:
                finish(action_name)
            yield item

    def _cancel(self, action_name: str) -> None:
        """Ends an action that turned out to be none."""
        self.stop(action_name)

    def summary(self) -> str:
        """Returns the results so far, as text."""
        return ""

    def describe(self) -> str:
        """Prints the summary, and returns it."""
        if text := self.summary():
            print(text, flush=True)
        return text


class PassThroughProfiler(BaseProfiler):
    """Does nothing, so that the calls can stay in the code."""

    def start(self, action_name: str) -> None:
        pass

    def stop(self, action_name: str) -> None:
        pass


def already_started(action_name: str) -> ValueError:
    return ValueError(f"action {action_name!r} is already started; stop it first")


def not_started(action_name: str) -> ValueError:
    return ValueError(f"action {action_name!r} is not started, so it cannot be stopped")


BATCH = 4096
# A float's exponent and first six bits name its bucket, whose middle is within 0.8% of it.
_SHIFT = 46
_LOWEST, _HIGHEST = (np.array([2.0**-30, 2.0**24]).view(np.int64) >> _SHIFT).tolist()


class ActionStats(NamedTuple):
    """Times are seconds."""

    count: int  # type: ignore[assignment]
    total: float
    mean: float
    p50: float
    p90: float
    p99: float
    max: float


class Durations:
    """Count, total and percentiles of any number of durations, in constant memory.

    Append to `recent`, and call `fold` once it holds a batch.
    """

    __slots__ = ("_buckets", "_longest", "_total", "began", "recent")

    def __init__(self) -> None:
        self.began: float | None = None
        self.recent: list[float] = []
        self._buckets = np.zeros(0, np.int64)
        self._total = self._longest = 0.0

    def fold(self) -> None:
        recent, self.recent = self.recent, []
        values = np.frombuffer(struct.pack(f"{len(recent)}d", *recent))
        self._buckets = self._buckets_with(values)
        self._total += float(values.sum())
        self._longest = float(values.max(initial=self._longest))

    def _buckets_with(
        self, values: "np.typing.NDArray[np.float64]"
    ) -> "np.typing.NDArray[np.int64]":
        places = np.clip(values.view(np.int64) >> _SHIFT, _LOWEST, _HIGHEST) - _LOWEST
        buckets = np.bincount(places, minlength=_HIGHEST - _LOWEST + 1)
        return buckets + self._buckets if len(self._buckets) else buckets

    def stats(self) -> ActionStats | None:
        values = np.array(self.recent, np.float64)
        so_far = np.cumsum(self._buckets_with(values))
        if not (count := int(so_far[-1])):
            return None
        total, longest = self._total + float(values.sum()), float(values.max(initial=self._longest))
        ranks = np.ceil(np.array([50, 90, 99]) * count / 100).astype(np.int64)
        if count == len(values):
            percentiles = np.sort(values)[ranks - 1]
        else:
            places = np.searchsorted(so_far, ranks).astype(np.int64) + _LOWEST
            percentiles = ((places << _SHIFT) + (1 << _SHIFT - 1)).view(np.float64)
        p50, p90, p99 = np.minimum(percentiles, longest).tolist()
        return ActionStats(count, total, total / count, p50, p90, p99, longest)


class Profiler(BaseProfiler):
    """How long each action takes."""

    def __init__(self) -> None:
        self._actions: dict[str, Durations] = {}

    def start(self, action_name: str) -> None:
        try:
            action = self._actions[action_name]
        except KeyError:
            action = self._actions[action_name] = Durations()
        if action.began is not None:
            raise already_started(action_name)
        if marks.current is not None:
            marks.current.begin(action, action_name)
        action.began = perf_counter()

    def stop(self, action_name: str) -> None:
        try:
            action = self._actions[action_name]
            # An action that is not running fails here, at no cost to one that is.
            action.recent.append(perf_counter() - action.began)  # type: ignore[operator]
        except (KeyError, TypeError):
            raise not_started(action_name) from None
        action.began = None
        if marks.current is not None:
            marks.current.end(action)
        if len(action.recent) >= BATCH:
            action.fold()

    def _cancel(self, action_name: str) -> None:
        action = self._actions[action_name]
        action.began = None
        if marks.current is not None:
            marks.current.end(action)

    def stats(self) -> dict[str, ActionStats]:
        """Returns the figures of the actions that have ended at least once, by falling total."""
        known = [
            (n, stats) for n, action in list(self._actions.items()) if (stats := action.stats())
        ]
        return dict(sorted(known, key=lambda item: -item[1].total))

    def summary(self) -> str:
        rows = [("Action", *ActionStats._fields)] + [
            (printable(str(name)), str(stats.count), *map(duration, stats[1:]))
            for name, stats in self.stats().items()
        ]
        width = max(len(row[0]) for row in rows)
        return "\n".join(
            row[0].ljust(width) + "".join(f" {c:>10}" for c in row[1:]) for row in rows
        )


class AdvancedProfiler(BaseProfiler):
    """Which functions each action spends its time in.

    `line_count_restriction` is a share of the lines if a float, and a number if an int.
    """

    def __init__(
        self,
        output_filename: str | os.PathLike[str] | None = None,
        line_count_restriction: float = 1.0,
    ) -> None:
        limit = line_count_restriction
        if not (isinstance(limit, int) and limit >= 0) and not (
            isinstance(limit, float) and 0 <= limit <= 1
        ):
            raise ValueError(
                f"line_count_restriction is {limit!r}, expected a share from 0.0 to 1.0, "
                "or a whole number of lines"
            )
        self._limit = limit
        self._path = None if output_filename is None else _usable(output_filename)
        self._actions: dict[str, SharedProfile] = {}
        self._running: set[str] = set()
        self._warned = False

    def __reduce__(self) -> tuple[Any, ...]:
        # A spawned worker starts afresh, since cProfile cannot be pickled.
        return type(self), (self._path, self._limit)

    def start(self, action_name: str) -> None:
        if action_name in self._running:
            raise already_started(action_name)
        profile_hook.claim_now_and_then()
        if profile_hook.traced_by_torch():
            user_profiler.make_way(profile_hook.OWN_PROFILER)
        self._running.add(action_name)
        if action_name not in self._actions:
            self._actions[action_name] = SharedProfile()
        if marks.current is not None:
            marks.current.begin(self._actions[action_name], action_name)
        if not self._actions[action_name].start() and not self._warned:
            self._warned = True
            say("AdvancedProfiler records nothing while another Python profiler is running")

    def stop(self, action_name: str) -> None:
        if action_name not in self._running:
            raise not_started(action_name)
        self._actions[action_name].stop()
        self._running.remove(action_name)
        if marks.current is not None:
            marks.current.end(self._actions[action_name])

    def summary(self) -> str:
        text = io.StringIO()
        for name, calls in list(self._actions.items()):
            print(f"Profile stats for: {printable(str(name))}", file=text)
            stats = calls.stats(text)
            stats.strip_dirs().sort_stats(pstats.SortKey.CUMULATIVE).print_stats(self._limit)
        return text.getvalue()

    def describe(self) -> str:
        """Writes the summary to `output_filename`, or else prints it, and returns it."""
        if self._path is None:
            return super().describe()
        path, rank, text = self._path, identify(os.environ).rank, self.summary()
        if rank:
            path = path.with_stem(f"{path.stem}-rank{rank}")
        try:
            path.write_text(text, "utf-8", "replace")
        except OSError as error:
            say(f"cannot write the profile ({describe(error)}), so it is printed")
            print(text, flush=True)
        return text


def _usable(name: str | os.PathLike[str]) -> Path:
    """Checks the file now, rather than after days of training."""
    try:
        path = Path(name).expanduser().absolute()
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise OSError("it is a folder, or cannot be written")
    except (OSError, TypeError, ValueError) as error:
        raise ValueError(f"output_filename {name!r} is unusable: {describe(error)}") from None
    return path
