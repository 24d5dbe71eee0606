"""The helper that tries the gate on a build of torch that is not listed.

A wrong guess at torch's layout crashes, so the windows are recorded in a child of the helper.
"""

import fcntl
import gc
import json
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from stepscope.errors import StepscopeError, describe
from stepscope.job.native import gate_trust
from stepscope.store.files import make_private, write_atomically

_LIMIT_S = 600
_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGILL)
_TASK = """
def work(x: Tensor, n: int):
    while n > 0:
        x = torch.tanh(x @ x)
        n -= 1
    return x
def launch(x: Tensor):
    return torch.jit._fork(work, x, 2000)
"""


def main(root: str) -> None:
    # It needs no device, and must claim none.
    os.environ.update(CUDA_VISIBLE_DEVICES="", TORCH_DEVICE_BACKEND_AUTOLOAD="0")
    with open(make_private(Path(root), Path(root)) / "gate.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # The jobs of one host take turns.
        __import__("torch")
        if not (path := Path(root, gate_trust.verdict_name())).exists():
            verdict = {"version": gate_trust.VERSION, "failure": _in_a_child()}
            write_atomically(path, json.dumps(verdict).encode())


def _in_a_child() -> str:
    """Raises where the child was only killed, which says nothing about the gate."""
    with tempfile.TemporaryDirectory() as folder:
        if not (child := os.fork()):
            try:
                signal.alarm(_LIMIT_S)
                _try_the_gate(Path(folder))
            except Exception as error:
                Path(folder, "failure").write_text(describe(error))
            finally:
                os._exit(0)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if -code in _CRASHES:
            return f"it crashed with {signal.Signals(-code).name}"
        if code:
            raise StepscopeError(f"the check was ended with the code {code}")
        return failure.read_text() if (failure := Path(folder, "failure")).exists() else ""


def _task_launcher() -> Callable[[], Callable[[], object]]:
    # A launch gives the wait for its task. TorchScript is deprecated, and may be gone.
    torch = sys.modules["torch"]
    try:
        launch = torch.jit.CompilationUnit(_TASK).launch
    except (AttributeError, RuntimeError):
        return lambda: lambda: None
    return lambda: launch(torch.eye(32)).wait


def _try_the_gate(folder: Path) -> None:
    # Each window leaves ranges open, on this thread and on another, that end in the next one.
    from stepscope.config.loader import from_data
    from stepscope.job.backends import ranges
    from stepscope.job.backends.kineto import KinetoBackend
    from stepscope.job.native import gate

    torch = sys.modules["torch"]
    gate_trust.take_on_trust()
    torch.set_num_threads(1)
    if not torch.autograd.kineto_available():
        raise StepscopeError("this build of torch has no Kineto")
    backend, launch, weight = KinetoBackend(), _task_launcher(), torch.ones(8, 8).requires_grad_()
    backend.device = "CPU"
    open_range, wait = ranges.begin("before"), launch()
    for step, switches in enumerate([{}, {"record_shapes": True, "profile_memory": True}] * 2):
        config = from_data({"close": "stock", **switches})
        recorder: Any = backend.recorder(backend.choose(config), config, folder)
        recorder.prepare(step)
        recorder.record(step)
        ranges.end(open_range)
        wait()
        (weight @ weight).sum().backward()
        open_range, wait = ranges.begin("outlives"), launch()
        if not gate.has_only_gates():
            raise StepscopeError("torch still calls its profiler past the gate")
        if step < 2:
            recorder.stop(between_steps=True)
        else:
            cut = threading.Thread(target=recorder.stop, kwargs={"between_steps": False})
            cut.start()
            cut.join()
            recorder.leave_thread()
        trace = recorder.export(keep=True).path.read_bytes()
        if b"aten::mm" not in trace or f"ProfilerStep#{step}".encode() not in trace:
            raise StepscopeError("a window has lost its operators")
        del recorder
        gc.collect()
    ranges.end(open_range)
    wait()
    with torch.autograd.profiler.profile() as theirs:
        weight.cos()
    if not any(event.name == "aten::cos" for event in theirs.function_events):
        raise StepscopeError("torch's own profiler no longer works after a window")
