"""The recordings that `Profile` takes."""

import multiprocessing
import os
import sys
import tempfile
import time
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from typing import Any, Protocol

from stepscope.config.loader import from_data
from stepscope.config.model import SWITCHES, Config
from stepscope.errors import StepscopeError
from stepscope.job.backends import marks, ranges
from stepscope.job.backends.ascend import AscendBackend
from stepscope.job.backends.backend import Backend
from stepscope.job.backends.registry import CPU, current_backend
from stepscope.job.native import gate_trust
from stepscope.protocol.identity import distributed_info, identify
from stepscope.store import capture
from stepscope.store.files import local_root
from stepscope.util.guard import guarded
from stepscope.util.stderr import say


class OneShotRecorder(Protocol):
    def begin(self, step: int) -> None: ...

    def is_last_step(self) -> bool:
        """Tells, as a step ends, whether it was the last."""

    def save(self) -> Path:
        """Stops, from whatever state `begin` reached, and writes the result."""


def make_recorder(
    kind: str, folder: Path, use_npu: bool, ascend: Any, options: dict[str, Any]
) -> OneShotRecorder:
    if kind == "ASCEND_PROFILER":
        return _AscendOneShot(folder, ascend, options, as_json=False)
    switches = {name: bool(options.get(name)) for name in SWITCHES}
    backend = current_backend()
    wanted = {"CPU": options.get("use_cpu"), "CUDA": options.get("use_cuda"), "NPU": use_npu}
    devices = dict.fromkeys(("CPU", backend.device))
    activities = [name for name in devices if wanted.get(name) is None or wanted[name]]
    if "NPU" in activities:
        kinds = sys.modules["torch_npu"].profiler.ProfilerActivity
        chosen = {"activities": [getattr(kinds, name) for name in activities]}
        return _AscendOneShot(folder, ascend, switches | chosen, as_json=True)
    on_device = backend.device in activities
    config = from_data({"close": "stock", **switches})
    config = config.with_values(activities=activities or ["CPU"])
    return _KinetoOneShot(folder, backend if on_device else CPU, config)


class _KinetoOneShot:
    def __init__(self, folder: Path, backend: Backend, config: Config) -> None:
        self._folder = folder
        self._staging = tempfile.TemporaryDirectory(prefix="stepscope-")
        if gate_trust.needs_a_check():
            with guarded(lambda why: say(f"this build of torch could not be checked: {why}")):
                gate_trust.check(local_root())
        self._recorder = backend.recorder(backend.choose(config), config, Path(self._staging.name))
        self._header: dict[str, Any] = {"distributedInfo": distributed_info(identify(os.environ))}
        self._header |= {name: 1 for name, on in config.switches.items() if on}

    def begin(self, step: int) -> None:
        self._recorder.prepare(step)
        self._recorder.record(step)

    def is_last_step(self) -> bool:
        return True

    def save(self) -> Path:
        with self._staging:
            self._recorder.stop(between_steps=True)
            if (export := self._recorder.export(keep=True)) is None:
                raise StepscopeError("the profiler did not start")
            for warning in export.warnings:
                say(warning)
            return _publish(export.path, self._folder, self._header)


class _AscendOneShot:
    """The job hands us torch_npu's own objects, so this calls torch_npu as the job would."""

    def __init__(
        self, folder: Path, ascend: Any, options: dict[str, Any], *, as_json: bool
    ) -> None:
        self._api = api = sys.modules["torch_npu"].profiler
        self._folder, self._as_json = folder, as_json
        self._scheduled = options.get("schedule") is not None
        self._earlier = set(folder.glob("*_ascend_pt"))
        self._hooks, self._until_stopped = ExitStack(), ExitStack()
        self._traces_python = any(map(options.get, AscendBackend.python_tracer_switches))
        self._began = False
        if ascend is None and not as_json:
            ascend = api._ExperimentalConfig(profiler_level=api.ProfilerLevel.Level2)
        handler = None if as_json else api.tensorboard_trace_handler(str(folder))
        self._profiler = api.profile(on_trace_ready=handler, experimental_config=ascend, **options)

    def begin(self, step: int) -> None:
        if self._began:
            self._profiler.step()
        else:
            self._began = True
            if self._traces_python and not (backend := AscendBackend()).why_no_python_tracing():
                from stepscope.job.backends.ascend_recorder import guard_the_tracer

                guard_the_tracer(backend, self._until_stopped)
            self._profiler.start()
        self._hooks.enter_context(marks.live(ranges.begin, ranges.end))

    def is_last_step(self) -> bool:
        self._hooks.close()
        saves = self._profiler.current_action == self._api.ProfilerAction.RECORD_AND_SAVE
        return saves or not self._scheduled

    def save(self) -> Path:
        """Stops and parses, and keeps the job's start method.

        torch_npu's parser makes fork the start method of the whole process.
        """
        start_method = multiprocessing.get_start_method(allow_none=True)
        try:
            return self._stop_and_parse()
        finally:
            multiprocessing.set_start_method(start_method, force=True)

    def _stop_and_parse(self) -> Path:
        self._hooks.close()
        with self._until_stopped:
            self._profiler.stop()
        # torch_npu prints its errors and carries on, so we judge by what it left.
        nothing = StepscopeError("torch_npu wrote no result; see its messages above")
        if not self._as_json:
            for result in set(self._folder.glob("*_ascend_pt")) - self._earlier:
                if f"_{os.getpid()}_" in result.name:
                    return result
            raise nothing
        with tempfile.TemporaryDirectory(prefix="stepscope-") as staging:
            trace = Path(staging, "trace.json")
            self._profiler.export_chrome_trace(str(trace))
            if not trace.exists():
                raise nothing
            return _publish(trace, self._folder, {})


def _publish(trace: Path, folder: Path, header: dict[str, Any]) -> Path:
    # Ranks that finish in the same second take the following seconds for their names.
    for moment in count(int(time.time())):
        target = folder / time.strftime("torch_prof_%Y%m%d%H%M%S.json", time.localtime(moment))
        if os.path.lexists(target):
            continue
        try:
            capture.copy_trace(trace, target, header, lambda: None)
        except FileExistsError:
            continue
        break
    return target
