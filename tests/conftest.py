import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import textwrap
from importlib.metadata import version
from pathlib import Path

import pytest
from differential.comparison import guarded_parent
from doubles.daemons import Daemon
from harness import TESTS, TRAIN, Job, steps_in, warm_parent
from hypothesis import settings
from npu_harness import ON_AN_NPU, npu_parent, npu_variables
from rank_harness import forked_ranks

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def private_environment(monkeypatch, tmp_path_factory):
    launchers = ("RANK", "WORLD_SIZE", "SLURM_", "OMPI_", "MASTER_", "TORCHELASTIC_")
    for name in list(os.environ):
        if name.startswith(("PROF_CONFIG", "MSMONITOR_", "KINETO_", "STEPSCOPE_", *launchers)):
            monkeypatch.delenv(name)
    local = tmp_path_factory.mktemp("local")
    monkeypatch.setenv("STEPSCOPE_LOCAL_DIR", str(local))
    # No test may reach a daemon of the host's.
    monkeypatch.setenv("KINETO_IPC_SOCKET_DIR", str(local / "no-daemon"))
    monkeypatch.setenv("STEPSCOPE_MSMONITOR_SOCKET", str(local / "no-daemon/dynolog.sock"))


@pytest.fixture(scope="session")
def guarded_heap(tmp_path_factory):
    """A warm parent in whose jobs a write into a profiler's freed buffers always crashes."""
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler, for the guarded heap")
    parent = guarded_parent(tmp_path_factory.mktemp("heap"))
    yield parent
    parent.close()


@pytest.fixture(scope="session")
def simulated_device():
    """Compiles it, and gives the PYTHONPATH with which torch loads it."""
    if not shutil.which("c++") or not version("torch").startswith("2.13."):
        pytest.skip("needs a C++ compiler and torch 2.13, for the simulated device")
    build = [sys.executable, TESTS / "doubles/simulated_device/build.py"]
    return subprocess.check_output(build, text=True)


@pytest.fixture
def launch(tmp_path):
    """Starts jobs/train.py after `setup`, or another command.

    It is forked from the warm parent. A launcher gets a new interpreter, and so does `cold`, for
    tests in which the start matters.
    """
    jobs = []

    def start(
        setup="", *, command=None, folder=tmp_path, cold=False, parent=warm_parent, **environ
    ):
        command = command or [TRAIN, textwrap.dedent(setup)]
        jobs.append(Job(folder, command, environ, None if cold or command[0] == "-m" else parent()))
        return jobs[-1]

    yield start
    for job in jobs:
        job.kill()


@pytest.fixture
def on_npu(launch):
    """As `launch`, on the real torch_npu. Several ranks train under DDP, with HCCL."""

    def start(setup="", *, ranks=1, **options):
        setup = ON_AN_NPU + textwrap.dedent(setup)
        if ranks > 1:
            options["command"] = forked_ranks(ranks, setup=setup, script=TRAIN)
        return launch(setup, parent=npu_parent, **npu_variables() | options)

    return start


@pytest.fixture
def job(launch):
    return launch().started()


@pytest.fixture(scope="session")
def true_losses(tmp_path_factory):
    """Gives the first losses of jobs/train.py, from a run with no stepscope in the process."""
    folder, known = tmp_path_factory.mktemp("reference"), []

    def first(count):
        assert count > 0
        if count > len(known):
            command = [TRAIN, f"pause, last_step = 0, {2 * count + 100}"]
            job = Job(folder, command, {"PROF_CONFIG_PATH": ""}, warm_parent())
            assert job.wait() == 0
            known[:] = job.losses
        return known[:count]

    return first


@pytest.fixture
def unharmed(true_losses):
    """Checks that the next window works, and that the job ends well with the very same losses."""

    def check(job, **config):
        trace = job.capture(active=2, **config)
        job.finish()
        assert len(steps_in(trace)) == 2
        assert job.losses == true_losses(len(job.losses))

    return check


@pytest.fixture
def daemons(monkeypatch):
    """Starts a daemon at one of the two private addresses, whose paths must be short."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stops:
        monkeypatch.setenv("KINETO_IPC_SOCKET_DIR", folder)
        monkeypatch.setenv("STEPSCOPE_MSMONITOR_SOCKET", f"{folder}/dynolog.sock")

        def start(name="dynolog"):
            daemon = Daemon(Path(folder, name))
            stops.callback(daemon.stop)
            return daemon

        yield start


@pytest.fixture
def browser(chromium):
    """Opens a file in a real Chromium, and fails on any error in its console."""

    def show(path):
        chromium.get(path.as_uri())
        return chromium

    yield show
    chromium.get("about:blank")
    assert chromium.get_log("browser") == []


@pytest.fixture(scope="session")
def chromium():
    from selenium import webdriver

    program, driver = (
        shutil.which("chromium") or shutil.which("chrome"),
        shutil.which("chromedriver"),
    )
    if not program or not driver:
        pytest.skip("needs chromium and chromedriver on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    flags = "headless disable-gpu disable-background-networking disable-component-update"
    for flag in [*flags.split(), "window-size=1280,1000", *["no-sandbox"] * (os.geteuid() == 0)]:
        options.add_argument(f"--{flag}")
    # No page of a test may reach another host, and Perfetto's viewer would try.
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    options.add_argument("--no-proxy-server")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
        opened.set_script_timeout(200)
        yield opened
