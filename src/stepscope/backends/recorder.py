"""What a window needs from a profiler."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol


@dataclass(frozen=True)
class Choice:
    """How a window is recorded and closed, and why."""

    # As status and manifests name it.
    profiler: str
    activities: tuple[str, ...]
    close_path: Literal["fast", "stock"]
    close_reason: str
    notes: tuple[str, ...] = ()

    @property
    def close(self) -> dict[str, str]:
        return {"path": self.close_path, "reason": self.close_reason}


@dataclass(frozen=True)
class Export:
    """A whole trace file or result folder on local disk."""

    path: Path
    warnings: list[str] = field(default_factory=list)
    # Folders that belong beside it. Their names begin with its own.
    siblings: list[Path] = field(default_factory=list)
    # What it lacks of what was asked for.
    flaw: str | None = None


class Recorder(Protocol):
    """One window. The first three calls come on the training thread, in this order."""

    any_thread_can_cut: bool

    def prepare(self, first_step: int) -> None:
        """Begin the warm-up, which lasts until `first_step`."""

    def record(self, step: int) -> None:
        """Begin to record, with `step` as the first step."""

    def mark(self, step: int) -> None:
        """End one step and begin `step`."""

    def can_cut(self, wait_s: float) -> bool:
        """Whether `stop` is safe on the calling thread now, in the middle of a step."""

    def stop(self, *, between_steps: bool) -> None:
        """Stop recording, from whatever state an earlier call reached. Safe to call again."""

    def leave_thread(self) -> None:
        """On the training thread, after a stop in mid-step: remove what that had to leave."""

    def forget(self) -> None:
        """In the child of a fork: stop recording, and touch nothing that the parent shares."""

    def export(self, *, keep: bool) -> Export | None:
        """On the window's own thread, after `stop`: free the profiler, and write if `keep`."""

    def bytes_to_close(self, recorded_bytes: int) -> int:
        """The memory that the window will need, given how much the process has grown in it."""
