"""What a window needs from a collector."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from stepscope.config.model import Config


class Collector:
    """Made for one window, on the training thread, as that opens."""

    # Its files are listed under this in the manifest.
    name: str
    # True for one that needs Python's profile hook, and so must make way for the job's profiler.
    takes_python_hook = False

    def __init__(self, config: Config) -> None:
        self._config = config
        self.warnings: list[str] = []

    def before_start(self) -> None:
        """On the training thread, before the profiler is prepared."""

    def start(self) -> None:
        """On the training thread, as the first recorded step begins."""

    def stop(self) -> None:
        """On any thread, whether or not it has started. After a cut it comes again."""

    def after_stop(self) -> None:
        """On the training thread, if the profiler has stopped between two steps."""

    def after_close(self, wanted: Callable[[], bool]) -> None:
        """Off the training thread, once the profiler is free. It may go on while `wanted`."""

    def forget(self) -> None:
        """It will not be saved: in the child of a fork, or at exit."""
        self.stop()

    def save(self, stem: Path) -> list[Path]:
        """Off the training thread: write `stem` with suffixes of its own, and return the files."""
        return []

    def trace_header(self) -> dict[str, Any]:
        """Entries for the trace's own `stepscope` object."""
        return {}
