"""Which functions each action spends its time in."""

import io
import os
import pstats
from pathlib import Path
from typing import Any

from stepscope.backends import marks, python_hook, user_profiler
from stepscope.backends.shared_cprofile import SharedProfile
from stepscope.base.stderr import printable, say
from stepscope.errors import describe
from stepscope.manual.actions import BaseProfiler, already_started, not_started
from stepscope.runtime.identity import identify


class AdvancedProfiler(BaseProfiler):
    """`line_count_restriction` is a share of the lines if a float, and a number if an int."""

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
        """A spawned worker starts afresh, since cProfile cannot be pickled."""
        return type(self), (self._path, self._limit)

    def start(self, action_name: str) -> None:
        if action_name in self._running:
            raise already_started(action_name)
        python_hook.claim_now_and_then()
        if python_hook.traced_by_torch():
            user_profiler.make_way(python_hook.OWN_PROFILER)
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
        """Write the summary to `output_filename`, or else print it, and return it."""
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
    """Checked now, rather than after days of training."""
    try:
        path = Path(name).expanduser().absolute()
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise OSError("it is a folder, or cannot be written")
    except (OSError, TypeError, ValueError) as error:
        raise ValueError(f"output_filename {name!r} is unusable: {describe(error)}") from None
    return path
