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
import subprocess
import sys
import sysconfig
import time
from pathlib import Path


class WarmParent:
    def __init__(self, **environ):
        # Imported here, since the parent runs this file and must not have loaded stepscope.
        from stepscope.boot.environment import unarmed

        self._process = subprocess.Popen(
            [sys.executable, __file__],
            env=unarmed(os.environ) | environ,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def start(self, command, environ, folder):
        exit_file = folder / "exit_code"
        exit_file.unlink(missing_ok=True)
        print(json.dumps([command, environ, str(folder)]), file=self._process.stdin, flush=True)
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
        command, environ, folder = json.loads(line)
        if os.fork():
            continue
        # This process stays behind, to pass on the job's exit code.
        os.chdir(folder)
        output = os.open("output", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        if not (job := os.fork()):
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            os.dup2(output, 1)
            os.dup2(output, 2)
            return command, environ
        try:
            print(job, flush=True)
            code = os.waitstatus_to_exitcode(os.waitpid(job, 0)[1])
            Path("exit_code.part").write_text(str(code))
            os.rename("exit_code.part", "exit_code")
        finally:
            os._exit(0)
    sys.exit()


def become(command, environ):
    os.environ.clear()
    os.environ.update(environ)
    sys.argv = command
    sys.path[:1] = [str(Path(command[0]).parent), *environ["PYTHONPATH"].split(os.pathsep)]
    site.addpackage(sysconfig.get_path("purelib"), "stepscope.pth", set())
    script = sys.modules["__main__"] = type(sys)("__main__")
    script.__file__ = command[0]
    exec(compile(Path(command[0]).read_text(), command[0], "exec"), vars(script))


if __name__ == "__main__":
    import torch._dynamo  # noqa: F401  Any optimizer would import it.

    gc.freeze()  # Or each job's shutdown copies every page.
    become(*serve())
