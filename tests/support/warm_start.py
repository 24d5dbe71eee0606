"""Starts jobs as forks of a process that has imported torch, which saves each of them seconds.

The parent is unarmed and never trains. A job arms itself through the installed .pth file, and ends
as any script does, with Python's whole shutdown.
"""

import contextlib
import gc
import json
import os
import signal
import site
import socket
import subprocess
import sys
import tempfile
import time
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from warm_monitor import use_in

IMPORTS = {
    # Any optimizer would import it.
    "torch": ["torch._dynamo"],
    "commands": [
        f"stepscope.cli.{name}" for name in ("capture", "diff", "doctor", "status", "top")
    ],
}


class WarmParent:
    def __init__(self, imports="torch", **environ):
        # Imported here, since the parent runs this file and must not have loaded stepscope.
        from stepscope.util.environment import unarmed

        self._exit_codes = tempfile.TemporaryDirectory()
        self._environ, self._monitors = unarmed(os.environ), ""
        self._process = subprocess.Popen(
            [os.environ.get("JOB_PYTHON", sys.executable), __file__, imports],
            env=self._environ | environ,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def keep_a_monitor_warm(self):
        if "JOB_PYTHON" in os.environ:  # A monitor checks the torch of its own Python.
            return self
        self._monitors = f"{self._exit_codes.name}/monitors"
        # A job kills a stopped monitor only if its command line has this program.
        program = Path(find_spec("stepscope").origin).with_name("monitor") / "launch.py"
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as requests:
            requests.bind(self._monitors)
            script, number = Path(__file__).with_name("warm_monitor.py"), requests.fileno()
            self._monitor_parent = subprocess.Popen(
                [sys.executable, script, str(number), program],
                env=self._environ | {"OPENBLAS_NUM_THREADS": "1"},
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[number],
            )
        return self

    def start(self, command, environ, folder, stdout, stderr):
        """`command` is a script or `-c`, and what follows it."""
        exit_file = Path(self._exit_codes.name, os.urandom(8).hex())
        environ = {"WARM_MONITOR": self._monitors} | environ
        paths = [str(path) for path in (folder, stdout, stderr, exit_file)]
        print(json.dumps([command, environ, *paths]), file=self._process.stdin, flush=True)
        return WarmProcess(int(self._process.stdout.readline()), exit_file)

    def close(self):
        self._process.stdin.close()
        self._process.wait()


class WarmProcess:
    """As much of `subprocess.Popen` as the tests use."""

    def __init__(self, pid, exit_file):
        self.pid, self._exit_file, self._code = pid, exit_file, None

    def poll(self):
        if self._code is None and self._exit_file.exists():
            self._code = int(self._exit_file.read_text())
        return self._code

    def wait(self, timeout=200):
        deadline = time.monotonic() + timeout
        while self.poll() is None:
            assert time.monotonic() < deadline, "timed out waiting for the job to end"
            time.sleep(0.01)
        return self._code

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.pid, signal.SIGKILL)


def serve():
    """Returns only in a new job, with what it is to run."""
    for line in sys.stdin:
        command, environ, folder, stdout, stderr, exit_file = json.loads(line)
        if os.fork():
            continue
        # This process stays behind, to pass on the job's exit code.
        os.chdir(folder)
        if not (job := os.fork()):
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            for number, path in ((1, stdout), (2, stderr)):
                os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), number)
            return command, environ
        try:
            print(job, flush=True)
            code = os.waitstatus_to_exitcode(os.waitpid(job, 0)[1])
            Path(f"{exit_file}.part").write_text(str(code))
            os.rename(f"{exit_file}.part", exit_file)
        finally:
            os._exit(0)
    sys.exit()


def become(command, environ):
    os.environ.clear()
    os.environ.update(environ)
    sys.argv = command
    sys.path[:1] = [
        os.path.dirname(command[0]),
        *filter(None, environ.get("PYTHONPATH", "").split(os.pathsep)),
    ]
    site.addpackage(Path(find_spec("stepscope").origin).parents[1], "stepscope.pth", set())
    if environ["WARM_MONITOR"] and "stepscope.boot" in sys.modules:
        use_in(
            sys.modules["stepscope.util.private_imports"].load("stepscope.job.agent.monitor_start")
        )
    script = sys.modules["__main__"] = type(sys)("__main__")
    if command[0] == "-c":
        exec(compile(sys.argv.pop(1), "<string>", "exec"), vars(script))
    else:
        script.__file__ = command[0]
        exec(compile(Path(command[0]).read_text(), command[0], "exec"), vars(script))


if __name__ == "__main__":
    for name in IMPORTS[sys.argv[1]]:
        import_module(name)
    gc.freeze()  # Or each job's shutdown copies every page.
    become(*serve())
