"""What all action profilers share."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")


class BaseProfiler(ABC):
    """Subclass it with `start` and `stop`, and `summary` if there is something to tell."""

    @abstractmethod
    def start(self, action_name: str) -> None:
        """Begin an action."""

    @abstractmethod
    def stop(self, action_name: str) -> None:
        """End an action."""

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
        """End an action that turned out to be none."""
        self.stop(action_name)

    def summary(self) -> str:
        """The results so far, as text."""
        return ""

    def describe(self) -> str:
        """Print the summary, and return it."""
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
