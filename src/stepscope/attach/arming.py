"""Arms a running job through `sys.remote_exec`, which Python has from 3.14 on."""

import os
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from stepscope.attach.tree import ancestors, check_permission, permission_refusal
from stepscope.errors import StepscopeError
from stepscope.procfs import outside, processes
from stepscope.store.control import ControlFolder
from stepscope.util.environment import unarmed

FOLDER = "attach"
_HELPERS_ANSWER_WITHIN_S = 2.0
_FIRST_PYTHON = (3, 14)
# It runs on the job's main thread, at any point, and what it raises is lost. So it only starts a
# thread. A fork or an exit waits for that, or it would find a module half imported.
_SCRIPT = """# Arms process {pid}. Python reads this when that process next runs any code.
import _thread, atexit, functools, os

def arm():
    try:
        __import__("importlib").invalidate_caches()
        from stepscope.util.private_imports import load
        said = load("stepscope.job.late_arming").arm({folder!a})
    except BaseException as error:
        said = f"failed: {{type(error).__name__}}: {{error}}"
    try:
        with open({answer!a}, "w", errors="replace") as file:
            file.write(said + "\\n")
    except OSError:
        pass

wait = functools.partial(_thread.start_joinable_thread(arm).join, 10)
os.register_at_fork(before=wait)
atexit.register(wait)
"""


@dataclass
class Armed:
    pid: int
    # "armed", "helper", "pending", "ended" or "failed".
    result: str
    message: str


def arm(root: int, control: ControlFolder, timeout: float) -> list[Armed]:
    check_permission(root)
    versions = {}
    parents = outside.tree(root)
    for pid in parents:
        with suppress(OSError):
            if processes.has_torch(pid):
                versions[pid] = processes.python_version(pid)
    if not versions:
        raise StepscopeError(f"neither process {root} nor any below it has loaded torch.")
    for pid, version in versions.items():
        if version is None or version < _FIRST_PYTHON:
            runs = "an unknown Python" if version is None else "Python {}.{}".format(*version)
            raise StepscopeError(
                f"process {pid} runs {runs}, and only 3.14 and later can be armed while they run. "
                f"Leave out --arm to sample it from outside."
            )
    answers = {pid: _send(pid, control, version) for pid, version in versions.items()}
    began = time.monotonic()
    while True:
        found = [_outcome(pid, answer) for pid, answer in answers.items()]
        armed = {each.pid for each in found if each.result == "armed"}
        waited = time.monotonic() - began
        for each in found if waited > _HELPERS_ANSWER_WITHIN_S else ():
            # Such as a fork server, or a worker with nothing to fetch.
            if each.result == "pending" and armed.intersection(ancestors(each.pid, parents)):
                each.result = "helper"
        if waited > timeout or all(each.result != "pending" for each in found):
            return found
        time.sleep(0.1)


def _send(pid: int, control: ControlFolder, version: tuple[int, int] | None) -> Path:
    # The script stays, since a process that is blocked reads it only later.
    owner, folder = outside.owner(pid), control.path / FOLDER
    made = [path for path in (control.path, folder) if not path.exists()]
    control.create()
    folder.mkdir(0o755, exist_ok=True)
    script = folder / f"{pid}-{os.urandom(4).hex()}.py"
    answer = script.with_suffix(".txt")
    script.write_text(_SCRIPT.format(pid=pid, folder=str(control.path), answer=str(answer)))
    script.chmod(0o644)
    for path in made if owner != os.geteuid() else ():
        os.chown(path, owner, -1)
    if not Path(f"/proc/{pid}/root{script}").exists():
        raise StepscopeError(f"process {pid} cannot see {control.path}. Name a folder that it can.")
    # Both sides must be the same release. Another user's program is never run with our rights.
    is_ours = version == sys.version_info[:2]
    if not is_ours and owner != os.geteuid():
        raise StepscopeError(f"run this with the same release of Python as process {pid}.")
    python = sys.executable if is_ours else os.readlink(f"/proc/{pid}/exe")
    call = "import sys; sys.remote_exec(int(sys.argv[1]), sys.argv[2])"
    command = [python, "-I", "-S", "-c", call, str(pid), str(script)]
    done = subprocess.run(command, env=unarmed(os.environ), capture_output=True, errors="replace")
    if "PermissionError" in done.stderr:
        raise permission_refusal(pid)
    if done.returncode:
        answer.write_text(f"failed: {done.stderr.strip().rpartition(chr(10))[2]}\n")
    return answer


def _outcome(pid: int, answer: Path) -> Armed:
    said = answer.read_text(errors="replace") if answer.exists() else ""
    if said.endswith("\n"):
        result, _, message = said.strip().partition(": ")
        if "No module named" in message:
            message += ". Install stepscope into the job's environment"
        return Armed(pid, result, message)
    if not Path(f"/proc/{pid}/exe").exists():
        return Armed(pid, "ended", "it has ended")
    return Armed(pid, "pending", "its main thread is blocked; it is armed when that goes on")
