"""How an Ascend job is detected, recorded and parsed."""

from __future__ import annotations

import os
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from stepscope.backends.backend import Backend, PartlyParsed
from stepscope.backends.recorder import Choice, Recorder
from stepscope.base.signal_errors import ignoring

if TYPE_CHECKING:  # A process that has no model loads the back ends, and needs no config.
    from stepscope.config.model import Config

_VISIBLE = "ASCEND_RT_VISIBLE_DEVICES"


class AscendBackend(Backend):
    device = "NPU"
    runtime_name = "torch_npu.npu"
    packages = ("torch", "torch_npu")
    python_tracer_switches = ("with_stack", "with_modules")
    writes_while_recording = stop_waits_for_the_device = True
    needs_the_gate = False
    parser = "torch_npu"
    user_profiler_calls = (
        "torch_npu.profiler.profiler_interface",
        "_ProfInterface.init_trace",
        "_ProfInterface.finalize_trace",
    )

    def installed(self) -> bool:
        return "torch_npu" in sys.modules or find_spec("torch_npu") is not None

    def address(self) -> str | None:
        with ignoring(Exception):
            index, visible = self.runtime.current_device(), os.environ.get(_VISIBLE)
            return f"dcmi {int(visible.split(',')[index]) if visible else index}"
        return None

    def choose(self, config: Config) -> Choice:
        activities, notes = self._activities(config)
        if config.gzip:
            notes.append("gzip is ignored on Ascend, whose result is a folder")
        reason = "torch_npu stops only on the thread that started it"
        return Choice("ascend", activities, "stock", reason, tuple(notes))

    def recorder(self, choice: Choice, config: Config, staging: Path) -> Recorder:
        from stepscope.backends.ascend.recorder import AscendRecorder

        return AscendRecorder(self, choice, config, staging)

    def postprocess(self, trace: Path, config: Config) -> bool:
        from stepscope.backends.ascend.parsing import parse

        if lacks := parse(trace):
            raise PartlyParsed(lacks)
        return True
