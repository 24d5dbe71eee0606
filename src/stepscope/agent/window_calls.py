"""The cProfile of a window, which `"cprofile": true` asks for."""

import io
import marshal
import pstats
from pathlib import Path

from stepscope.backends.python_calls import PythonCalls
from stepscope.config.model import Config
from stepscope.store.files import write_atomically

_LINES = 100


class WindowCalls:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._calls: PythonCalls | None = None
        self.warnings: list[str] = []

    def start(self) -> None:
        if not self._config.cprofile:
            return
        if self._config.with_stack and self._config.detail == "full":
            self.warnings.append("cprofile is ignored: with_stack needs the same hook of Python's")
            return
        # cProfile discards what a signal's handler raises while it names a C function.
        self._calls = PythonCalls(c_functions=False)
        if not self._calls.start():
            self.stop()
            self._calls = None
            self.warnings.append("cprofile is ignored: the job's own Python profiler is running")

    def stop(self) -> None:
        if self._calls is not None:
            self._calls.stop()

    def save(self, stem: Path) -> str | None:
        """Writes STEM.prof, as `python -m cProfile -o` would, and returns that file's name."""
        if self._calls is None:
            return None
        text = io.StringIO()
        stats = self._calls.stats(text)
        write_atomically(Path(f"{stem}.prof"), marshal.dumps(vars(stats)["stats"]))
        stats.sort_stats(pstats.SortKey.CUMULATIVE).print_stats(_LINES)
        write_atomically(Path(f"{stem}.prof.txt"), text.getvalue().encode(errors="replace"))
        return f"{stem.name}.prof"
