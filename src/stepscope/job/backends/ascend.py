"""How an Ascend job is detected, recorded and parsed."""

from __future__ import annotations

import os
import sys
from collections import deque
from importlib import import_module
from importlib.util import find_spec
from math import inf
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Any

from stepscope.config.model import Choice
from stepscope.errors import StepscopeError
from stepscope.job.backends.backend import Backend, PartlyParsed, Recorder
from stepscope.util.signal_errors import ignoring

if TYPE_CHECKING:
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

    def tracer_to_confine(self) -> str | None:
        return "libtorch_npu.so"

    def recorder(self, choice: Choice, config: Config, staging: Path) -> Recorder:
        from stepscope.job.backends.ascend_recorder import AscendRecorder

        return AscendRecorder(self, choice, config, staging)

    def postprocess(self, trace: Path, config: Config) -> bool:
        from stepscope.job.backends.ascend_results import parse

        if lacks := parse(trace):
            raise PartlyParsed(lacks)
        return True


# Hands `dyno npu-monitor` to msMonitor's plug-in, as torch_npu's own client does.
#
# The plug-in does not tell whether it runs, so that is taken from the requests.


# The plug-in stops by itself after its duration, and then writes what it holds.
_STOPS_WITHIN_S = 3.0
_requests: deque[dict[str, str]] = deque(maxlen=16)
_plug_in: Any = None
_runs_until = 0.0


def ask_npu_monitor(options: dict[str, str]) -> None:
    """Queues a request for the plug-in, on any thread."""
    _requests.append(options)


def npu_monitor_is_running() -> bool:
    return monotonic() < _runs_until


def npu_monitor_has_the_profiler() -> bool:
    return bool(_requests) or npu_monitor_is_running()


def pass_to_npu_monitor() -> None:
    """Passes the requests on.

    Call it on the training thread between steps, while no profiler runs.
    """
    global _plug_in, _runs_until
    while _requests:
        options = _requests.popleft()
        _plug_in = _plug_in or _load()
        duration_s = float(options.get("DURATION") or 0)
        _plug_in.enable_dyno_npu_monitor(options | {"is_valid": "True"})
        if options.get("NPU_MONITOR_STOP") == "true":
            _runs_until = 0.0
        elif options.get("NPU_MONITOR_START") == "true" and not npu_monitor_is_running():
            _runs_until = monotonic() + duration_s + _STOPS_WITHIN_S if duration_s > 0 else inf


def finish_npu_monitor() -> None:
    if _plug_in is not None:
        _plug_in.finalize_dyno()


def forget_npu_monitor() -> None:
    """Drops the plug-in in the child of a fork, which has none of its threads."""
    global _plug_in, _runs_until
    _plug_in, _runs_until = None, 0.0
    _requests.clear()


def _load() -> Any:
    try:
        return import_module("IPCMonitor").PyDynamicMonitorProxy()
    except ImportError as error:
        raise StepscopeError(
            f"it needs msMonitor's plug-in, the package mindstudio_monitor ({error})"
        ) from None
