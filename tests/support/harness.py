"""Starts real training processes, and reads what stepscope makes of them."""

import contextlib
import functools
import gzip
import json
import os
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import msgspec
import psutil
import pytest
from warm_start import WarmParent

from stepscope.classify.health import read_statuses
from stepscope.config.text import MAX_BYTES
from stepscope.store.control import ControlFolder
from stepscope.store.files import read_snapshot, write_atomically
from stepscope.store.outcome import FINAL_KINDS

# How many times slower the jobs run, as in an emulator.
SLOWDOWN = int(os.environ.get("JOB_SLOWDOWN", 1))
TESTS = Path(__file__).parents[1]
ROOT = TESTS.parent
TRAIN = TESTS / "jobs/train.py"


def vendor_wheel(name):
    for path in Path(os.environ.get("VENDOR_WHEELS", "/nonexistent")).glob(name):
        return path
    return pytest.skip(f"{name} is not unpacked in $VENDOR_WHEELS; see scripts/test")


def shared_data(name):
    path = Path(os.environ.get("SAMPLE_DATA") or ROOT.parent / "shared/data", name)
    if not path.exists():
        pytest.skip(f"the sample file {name} is not in ../shared/data")
    return path


def long(*values):
    """Marks a case that only `scripts/test --all` runs, to keep the default suite quick."""
    return pytest.param(*values, marks=pytest.mark.long)


def wait_for(condition, what="the condition", timeout=120):
    """The pauses grow with the condition's cost, so that waiting leaves the cores to the jobs."""
    deadline = time.monotonic() + timeout
    while True:
        began = time.thread_time()
        if result := condition():
            return result
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(min(0.02 + 30 * (time.thread_time() - began), 1))


def python(code, *, cwd=None, flags=(), check=True, **environ):
    done = subprocess.run(
        [sys.executable, *flags, "-c", textwrap.dedent(code)],
        env=os.environ | {name: str(value) for name, value in environ.items()},
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=280,
    )
    assert not check or done.returncode == 0, done.stderr
    return done


@functools.cache
def warm_parent():
    """It ends when this process does."""
    return WarmParent().keep_a_monitor_warm()


@functools.cache
def warm_cli():
    return WarmParent("commands")


def warm_python(code, *arguments, cwd=None, check=True, parent=warm_parent, **environ):
    """As `python`, for code that would import torch and does not depend on when."""
    environ = os.environ | {name: str(value) for name, value in environ.items()}
    with tempfile.TemporaryDirectory() as folder:
        stdout, stderr = Path(folder, "stdout"), Path(folder, "stderr")
        command = ["-c", textwrap.dedent(code), *map(str, arguments)]
        code = parent().start(command, environ, cwd or folder, stdout, stderr).wait(280)
        done = subprocess.CompletedProcess(command, code, stdout.read_text(), stderr.read_text())
    assert not check or done.returncode == 0, done.stderr
    return done


def cli(*arguments, cwd=None, **environ):
    """Runs a command in a process of its own, forked from one that has imported the commands."""
    code = "import runpy; runpy.run_module('stepscope', run_name='__main__')"
    return warm_python(code, *arguments, cwd=cwd, check=False, parent=warm_cli, **environ)


def load_trace(path):
    with (gzip.open if str(path).endswith(".gz") else open)(path, "rb") as file:
        return json.load(file)


def names(path, category):
    events = load_trace(path)["traceEvents"]
    return [event["name"] for event in events if event.get("cat") == category]


def steps_in(path):
    marks = [name for name in names(path, "user_annotation") if name.startswith("ProfilerStep#")]
    return sorted(int(name.partition("#")[2]) for name in marks)


def manifest_of(trace):
    rank = Path(trace).name.replace("_", ".").partition(".")[0]
    return json.loads((Path(trace).parent / f"{rank}.manifest").read_text())


def write_config(folder, config):
    """Returns the id of the request."""
    path = Path(folder, "profiler_config.json")
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, config if isinstance(config, bytes) else json.dumps(config).encode())
    return read_snapshot(path, MAX_BYTES).id


class Ranks(list):
    """A command to be run once for each of these sets of variables."""

    def __init__(self, command, environs):
        super().__init__(command)
        self.environs = environs


class RankProcesses:
    """They end together, with the first exit code that is not 0."""

    def __init__(self, processes):
        self.members = processes
        self.pid = processes[0].pid

    def poll(self):
        codes = [process.poll() for process in self.members]
        return next(filter(None, codes), None if None in codes else 0)

    def wait(self, timeout=200):
        wait_for(lambda: self.poll() is not None, "the ranks to end", timeout)
        return self.poll()


class Job:
    """A process in `folder`, armed with the control folder `folder/control`."""

    def __init__(self, folder, command, environ, warm_parent=None):
        self.folder = folder
        self.control = Path(environ.get("PROF_CONFIG_PATH") or folder / "control")
        folder.mkdir(exist_ok=True)
        environ = {"PROF_CONFIG_PATH": self.control, "PYTHONPATH": TESTS / "doubles"} | environ
        environ = os.environ | {name: str(value) for name, value in environ.items()}
        ranks, command, log = (
            getattr(command, "environs", None),
            [*map(str, command)],
            folder / "output",
        )
        log.write_bytes(b"")
        if warm_parent is not None:
            started = [
                warm_parent.start(command, environ | own, folder, log, log) for own in ranks or [{}]
            ]
            self.process = RankProcesses(started) if ranks else started[0]
            return
        python = os.environ.get("JOB_PYTHON", sys.executable)
        with open(log, "wb") as output:
            self.process = subprocess.Popen(
                [python, *command], env=environ, cwd=folder, stdout=output, stderr=output
            )

    def __repr__(self):
        return f"Job({self.statuses()}, {self.output[-3000:]})"

    @property
    def output(self):
        return (self.folder / "output").read_text(errors="replace")

    @property
    def log(self):
        homes = ControlFolder(self.control).homes
        return "".join(p.read_text() for h in homes for p in h.glob("log/*.log") if p.is_file())

    @property
    def losses(self):
        return (self.folder / "losses").read_text().split()

    def traces(self):
        return sorted(self.folder.glob("**/rank*.pt.trace.json*"))

    def statuses(self, *, starting=False):
        found = read_statuses(ControlFolder(self.control))[0]
        return msgspec.to_builtins([s for s in found if starting or s.start_up_run is None])

    def status(self):
        return next((s for s in self.statuses() if s["pid"] == self.process.pid), None)

    def until(self, condition, what="the condition", timeout=120):
        def check():
            running = self.process.poll() is None
            result = condition()
            assert result or running, f"the job ended before {what}: {self!r}"
            return result

        return wait_for(check, what, timeout)

    def started(self):
        self.until(self.status, "its first status")
        return self

    def until_state(self, state):
        self.until(lambda: self.status()["state"] == state, f"the state {state}")

    def ask(self, **config):
        return write_config(self.control, {"start_step": -1, "sample_s": 0} | config)

    def outcome(self, request, kinds=FINAL_KINDS):
        def find():
            outcomes = (self.status() or {"outcomes": []})["outcomes"]
            found = [o for o in outcomes if o["request"] == request and o["kind"] in kinds]
            return found and found[-1]

        return self.until(find, f"an outcome of {kinds}")

    def trace(self, request):
        outcome = self.outcome(request)
        assert outcome["kind"] == "saved", outcome
        return Path(outcome["trace"])

    def capture(self, **config):
        return self.trace(self.ask(**config))

    def do(self, code, *, wait=True):
        """Run `code` on the training thread, between two steps."""
        done = self.folder / "done"
        done.unlink(missing_ok=True)
        code = textwrap.dedent(code) + f"\nopen({str(done)!r}, 'w').close()"
        write_atomically(self.folder / "do.py", code.encode())
        if wait:
            self.until(done.exists, "the job to run the code")

    def value(self, expression):
        self.do(f"import json, pathlib\npathlib.Path('value').write_text(json.dumps({expression}))")
        return json.loads((self.folder / "value").read_text())

    def wait(self):
        return self.process.wait(timeout=200)

    def finish(self):
        self.do("last_step = 0", wait=False)
        assert self.wait() == 0, self.output

    def kill(self):
        for process in getattr(self.process, "members", [self.process]):
            if process.poll() is None:
                children = []
                with contextlib.suppress(psutil.NoSuchProcess):
                    children = psutil.Process(process.pid).children(recursive=True)
                for child in children:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        child.kill()
                process.kill()
                process.wait()
