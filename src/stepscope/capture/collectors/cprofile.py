"""The cProfile of a window, which `"cprofile": true` asks for."""

import io
import marshal
import pstats
from pathlib import Path

from stepscope.backends.shared_cprofile import SharedProfile
from stepscope.capture.collectors.collector import Collector
from stepscope.config.model import Config
from stepscope.store.files import write_atomically

_LINES = 100


class CProfileCollector(Collector):
    name = "cprofile"

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.takes_python_hook = config.cprofile
        self._calls: SharedProfile | None = None

    def start(self) -> None:
        if not self._config.cprofile:
            return
        if self._config.switches["with_stack"]:
            self.warnings.append("cprofile is ignored: with_stack needs the same hook of Python's")
            return
        # cProfile discards what a signal's handler raises while it names a C function.
        self._calls = SharedProfile(c_functions=False)
        if not self._calls.start():
            self.stop()
            self._calls = None
            self.warnings.append("cprofile is ignored: the job's own Python profiler is running")

    def stop(self) -> None:
        if self._calls is not None:
            self._calls.stop()

    def save(self, stem: Path) -> list[Path]:
        """The first is what `python -m cProfile -o` would write."""
        if self._calls is None:
            return []
        binary, listing, text = Path(f"{stem}.prof"), Path(f"{stem}.prof.txt"), io.StringIO()
        stats = self._calls.stats(text)
        write_atomically(binary, marshal.dumps(vars(stats)["stats"]))
        stats.sort_stats(pstats.SortKey.CUMULATIVE).print_stats(_LINES)
        write_atomically(listing, text.getvalue().encode(errors="replace"))
        return [binary, listing]
