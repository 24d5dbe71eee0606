"""What the devices that Kineto records have in common."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Literal

from stepscope.backends.backend import Backend
from stepscope.backends.recorder import Choice, Recorder
from stepscope.base.unpatched import sleep
from stepscope.native import proved
from stepscope.native.libtorch import gate_trust

if TYPE_CHECKING:  # A process that has no model loads the back ends, and needs no config.
    from stepscope.config.model import Config

CLOSE_SETTING = "STEPSCOPE_CLOSE"
_BY_THE_CLOCK = "clock"
_NO_OPERATORS = "only steps, phases and stack samples are recorded"


class KinetoBackend(Backend):
    why_no_device_events = "This build of torch may be unable to trace the device"

    def choose(self, config: Config) -> Choice:
        activities, notes = self._activities(config)
        if ignored := ", ".join(config.changed_ascend_options):
            notes.append(f"this job uses no NPU, so these options are ignored: {ignored}")
        if activities != ("CPU",) and (why := self.why_no_device_recording()):
            activities = ("CPU",)
            notes.append(f"recording only the CPU: {why}")
        path, reason = self._close_path(config, on_device=activities != ("CPU",))
        if path == "stock" and (why := gate_trust.why_not()):
            reason = f"{why}. Without it, torch's profiler can crash a job"
            return Choice(_BY_THE_CLOCK, ("CPU",), path, reason)
        return Choice("kineto", activities, path, reason, tuple(notes))

    def recorder(self, choice: Choice, config: Config, staging: Path) -> Recorder:
        from stepscope.backends.clock_recorder import ClockRecorder
        from stepscope.backends.kineto.recorder import KinetoRecorder

        if choice.profiler == _BY_THE_CLOCK:
            return ClockRecorder(staging, f"{_NO_OPERATORS}: {choice.close_reason}")
        return KinetoRecorder(self, choice, config, staging)

    def why_no_device_recording(self) -> str | None:
        return None

    def why_no_python_tracing(self) -> str | None:
        """Where torch's tracer could abort the job."""
        if why := proved.why_not_this_python():
            return f"the guard that keeps signals out of torch's tracer {why}"
        if sys.version_info >= (3, 14) and sys.modules["torch"].__version__ < (2, 12):
            return "before torch 2.12, its tracer can abort Python 3.14 when another thread runs"
        return None

    def before_recording(self) -> None:
        """On the training thread, before a window that records the device."""

    def wait_for_streams(self, limit_s: float) -> bool:
        """Whether this thread's streams finish their work in time.

        To synchronise would wait for every stream, and so for ever on a receive that a pipeline
        has posted ahead.
        """
        deadline = monotonic() + limit_s
        for stream in map(self.runtime.current_stream, self.devices_in_use()):
            while not stream.query():
                if monotonic() > deadline:
                    return False
                sleep(0.0002)
        return True

    def _close_path(
        self, config: Config, *, on_device: bool
    ) -> tuple[Literal["fast", "stock"], str]:
        from stepscope.native.libtorch import fast_close

        setting, source = str(config.close), '"close"'
        if setting == "auto":
            setting, source = os.environ.get(CLOSE_SETTING, "").strip().lower(), CLOSE_SETTING
        if setting == "stock":
            return "stock", f"{source} asks for it"
        if setting not in ("", "auto", "fast"):
            return "stock", f"{source} is {setting!r}, expected auto, fast or stock"
        if unavailable := fast_close.why_unavailable():
            return "stock", unavailable
        if setting == "fast":
            return "fast", f"{source} asks for it"
        if unproved := proved.why_no_fast_close(with_stacks=config.switches["with_stack"]):
            return "stock", f"the fast close {unproved}"
        if on_device:
            return "stock", f"the fast close has not been proved on {self.device}"
        return "fast", "proved on this torch version and device"
