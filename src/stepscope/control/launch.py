"""Starting a job with stepscope armed."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from stepscope.classify.health import read_statuses
from stepscope.errors import StepscopeError
from stepscope.store.control import ControlFolder
from stepscope.util.environment import CONFIG_PATH, disabled

_PACKAGE = Path(__file__).parents[1]
_DEMO_START_S = 300


def armed_environment(control: ControlFolder | None) -> dict[str, str]:
    """Returns an environment that arms a job, also where Python does not read our .pth file."""
    environ = dict(os.environ)
    if control is not None:
        environ[CONFIG_PATH] = str(control.path)
    installed, checked_out = _PACKAGE / "boot/shim", _PACKAGE.parents[1] / "sitecustomize_template"
    shim = str(installed if installed.is_dir() else checked_out)
    environ["PYTHONPATH"] = os.pathsep.join(filter(None, [shim, environ.get("PYTHONPATH")]))
    return environ


@contextmanager
def demo_job(control: ControlFolder) -> Iterator[None]:
    """Enters once the job is stepping, and ends the job on the way out."""
    if find_spec("torch") is None:
        raise StepscopeError("the demo trains a model, so it needs torch: pip install torch")
    if disabled(os.environ):
        raise StepscopeError("STEPSCOPE_DISABLE is set, so the demo could capture nothing")
    command = [sys.executable, "-m", "stepscope.control.demo_job"]
    log = control.path / "demo.log"
    with open(log, "wb") as output:
        job = subprocess.Popen(
            command, cwd=control.path, env=armed_environment(control), stdout=output, stderr=output
        )
    try:
        deadline = time.monotonic() + _DEMO_START_S
        while not any(s.pid == job.pid and s.step > 3 for s in read_statuses(control)[0]):
            if job.poll() is not None or time.monotonic() > deadline:
                raise StepscopeError(f"the demo's job did not start training; see {log}")
            time.sleep(0.1)
        yield
    finally:
        job.terminate()
        job.wait()
