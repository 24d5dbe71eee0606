"""The recordings that `Profile` takes."""

import os
import sys
import tempfile
import time
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from typing import Any, Protocol

from stepscope.backends import choose, devices, marks, ranges
from stepscope.cluster.identity import distributed_info, identify
from stepscope.config.model import Config
from stepscope.errors import StepscopeError
from stepscope.store import capture

_SWITCHES = ("record_shapes", "profile_memory", "with_stack", "with_flops")


class Shot(Protocol):
    def begin(self, step: int) -> None: ...

    def is_last_step(self) -> bool:
        """Called as a step ends."""

    def save(self) -> Path:
        """Stop, from whatever state `begin` reached, and write the result."""


def make_shot(kind: str, folder: Path, use_npu: bool, ascend: Any, options: dict[str, Any]) -> Shot:
    if kind == "ASCEND_PROFILER":
        return _AscendShot(folder, ascend, options, as_json=False)
    switches = {name: bool(options.get(name)) for name in _SWITCHES}
    accelerator = devices.accelerator_in_use()
    wanted = {"CPU": options.get("use_cpu"), "CUDA": options.get("use_cuda"), "NPU": use_npu}
    activities = [a for a in ("CPU", accelerator) if a and (wanted[a] is None or wanted[a])]
    if "NPU" in activities:
        kinds = sys.modules["torch_npu"].profiler.ProfilerActivity
        chosen = {"activities": [getattr(kinds, name) for name in activities]}
        return _AscendShot(folder, ascend, switches | chosen, as_json=True)
    return _KinetoShot(folder, {"activities": activities or ["CPU"], "close": "stock", **switches})


class _KinetoShot:
    def __init__(self, folder: Path, options: dict[str, Any]) -> None:
        self._folder = folder
        self._staging = tempfile.TemporaryDirectory(prefix="stepscope-")
        config = Config.model_validate(options)
        choice = choose.choose(config, "CUDA" if "CUDA" in config.activities else None)
        self._recorder = choose.make_recorder(choice, config, Path(self._staging.name))
        self._header: dict[str, Any] = {"distributedInfo": distributed_info(identify(os.environ))}
        self._header |= {name: 1 for name in _SWITCHES if options[name]}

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
            return _publish(export.path, self._folder, self._header)


class _AscendShot:
    """The job hands us torch_npu's own objects, so this calls torch_npu as the job would."""

    def __init__(
        self, folder: Path, ascend: Any, options: dict[str, Any], *, as_json: bool
    ) -> None:
        self._api = api = sys.modules["torch_npu"].profiler
        self._folder, self._as_json = folder, as_json
        self._scheduled = options.get("schedule") is not None
        self._earlier = set(folder.glob("*_ascend_pt"))
        self._hooks = ExitStack()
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
            self._profiler.start()
        self._hooks.enter_context(marks.live(ranges.begin, ranges.end))

    def is_last_step(self) -> bool:
        self._hooks.close()
        saves = self._profiler.current_action == self._api.ProfilerAction.RECORD_AND_SAVE
        return saves or not self._scheduled

    def save(self) -> Path:
        self._hooks.close()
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
    """Ranks that finish in the same second take the following seconds for their names."""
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
