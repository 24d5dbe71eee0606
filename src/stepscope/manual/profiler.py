"""How long each action takes."""

from time import perf_counter

from stepscope.backends import marks
from stepscope.base.stderr import printable
from stepscope.base.units import duration
from stepscope.manual.actions import BaseProfiler, already_started, not_started
from stepscope.manual.durations import BATCH, ActionStats, Durations


class Profiler(BaseProfiler):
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
        """Of the actions that have ended at least once, by falling total."""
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
