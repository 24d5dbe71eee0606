"""Whole scripts, with and without torch, that must print and leave the same when they are armed."""

import os
import shutil
import subprocess
import sys
import textwrap

import pytest
from harness import long, write_config

# What the script imports itself is Python's own. For any later import, there is a decoy.
PRELUDE = """
import sys
folder = sys.path.pop(0)
import ctypes, glob, multiprocessing.connection, multiprocessing.popen_fork, os, signal, socket
import multiprocessing.popen_spawn_posix, subprocess, threading, time
{imports}
sys.path.insert(0, folder)

def footprint():
    tasks = os.listdir("/proc/self/task")
    children = [open(path).read() for path in glob.glob("/proc/self/task/*/children")]
    names = sorted(name for name in sys.modules if not name.startswith("stepscope"))
    return len(tasks), len("".join(children).split()), len(os.listdir("/proc/self/fd")), names

def train(steps=3):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(steps):
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        time.sleep(0.03)
        yield

def reap_all():
    codes = []
    try:
        while True:
            codes.append(os.waitstatus_to_exitcode(os.wait()[1]))
    except ChildProcessError:
        return sorted(filter(None, codes))
"""
DECOY = "import posix; posix.write(1, b'the decoy %s has run\\n'); raise SystemExit(9)"
WITHOUT_TORCH = {
    "a server": """
        with socket.create_server(("127.0.0.1", 0)):
            time.sleep(0.3)
            print(footprint())
    """,
    "a launcher": """
        open("other.py", "w").write("import os; print(len(os.listdir('/proc/self/task')))")
        subprocess.run([sys.executable, "other.py"])
        print(footprint())
    """,
    "forked workers": """
        def work():
            time.sleep(0.2)
            print(footprint(), flush=True)
        for _ in range(2):
            (child := multiprocessing.get_context("fork").Process(target=work)).start()
            child.join()
        print(footprint())
    """,
    "a spawned worker that limits its threads": """
        def work():
            print(footprint(), "numpy" in sys.modules)
        if __name__ == "__main__":
            sys.path.remove(folder), os.chdir("/")
            (child := multiprocessing.get_context("spawn").Process(target=work)).start()
            child.join()
    """,
    "a sandbox": """
        def run():
            print(ctypes.CDLL(None).unshare(0x10000000), footprint(), flush=True)
            for name in ("getcwd", "getpid", "kill", "listdir", "open", "stat", "unlink", "write"):
                setattr(os, name, None)
            sys.exit(4)
        (child := multiprocessing.get_context("fork").Process(target=run)).start()
        child.join()
        print(child.exitcode)
    """,
}
# Each goes on once its job has a monitor.
WITH_A_MODEL = {
    "children of a trainer": """
        def work():
            time.sleep(2.5)
            tasks, children, _, _ = footprint()
            print(tasks, children, flush=True)
        list(train())
        (child := multiprocessing.get_context("fork").Process(target=work)).start()
        child.join()
    """,
    "a model in a sandbox": """
        def run():
            os.kill = os.getcwd = os.unlink = None
            list(train())
            print(footprint()[:2], flush=True)
        torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), 0.1)
        (child := multiprocessing.get_context("fork").Process(target=run)).start()
        child.join()
        print(child.exitcode)
    """,
    "a wait for any child while monitors restart": """
        signal.signal(signal.SIGCHLD, lambda *_: heard.append(1))
        heard, steps = [], train(200)
        for _ in range(3):
            for _ in range(30):
                next(steps)
            for path in glob.glob("control/status/*[0-9].json"):
                monitor = open(path).read().partition('"monitor": ')[2].partition(",")[0]
                if os.path.exists(f"/proc/{monitor}"):
                    os.kill(int(monitor), signal.SIGKILL)
            print(reap_all(), heard)
    """,
    "a subreaper that trains": """
        ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)
        list(train(100))
        print(reap_all())
    """,
    "a subreaper that launches": """
        ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)
        if not os.fork():
            list(train(60))
            sys.exit(5)
        print(reap_all())
    """,
}
FIRST_PROCESS = ["unshare", "--user", "--map-root-user", "--pid", "--fork", "--mount-proc"]


def run(folder, body, *, armed, imports="", before=(), config=None):
    folder.mkdir()
    (folder / "job.py").write_text(PRELUDE.format(imports=imports) + textwrap.dedent(body))
    for name in sys.stdlib_module_names:
        (folder / f"{name}.py").write_text(DECOY % name)
    if config:
        write_config(folder / "control", config)
    environ = os.environ | {"PROF_CONFIG_PATH": "control" * armed, "OMP_NUM_THREADS": "1"}
    command = [*before, os.environ.get("JOB_PYTHON", sys.executable), "job.py"]
    done = subprocess.run(
        command, cwd=folder, env=environ, capture_output=True, text=True, timeout=150
    )
    return done.returncode, done.stdout, done.stderr


def assert_the_same(tmp_path, body, **options):
    plain = run(tmp_path / "plain", body, armed=False, **options)
    assert plain[0] == 0 and plain[1] and "decoy" not in plain[1], plain
    assert run(tmp_path / "armed", body, armed=True, **options) == plain


@pytest.mark.parametrize("name", WITHOUT_TORCH)
def test_a_script_with_no_torch_cannot_tell(tmp_path, name):
    assert_the_same(tmp_path, WITHOUT_TORCH[name])
    assert not (tmp_path / "armed/control").exists()


QUICK = ("a model in a sandbox",)


@pytest.mark.parametrize("name", [n if n in QUICK else long(n) for n in WITH_A_MODEL])
def test_a_job_never_meets_our_processes(tmp_path, name):
    assert_the_same(tmp_path, WITH_A_MODEL[name], imports="import torch._dynamo")


@pytest.mark.parametrize("name", ["a subreaper that trains", long("a subreaper that launches")])
@pytest.mark.thorough
def test_nor_does_a_containers_first_process(tmp_path, name):
    if not shutil.which("unshare") or subprocess.run([*FIRST_PROCESS, "true"]).returncode:
        pytest.skip("needs unshare, and leave to make namespaces")
    assert_the_same(
        tmp_path, WITH_A_MODEL[name], imports="import torch._dynamo", before=FIRST_PROCESS
    )
    assert list(tmp_path.glob("armed/control/steps/*"))
    assert name.endswith("launches") or not list(tmp_path.glob("armed/control/status/*starting*"))


EVERYTHING = dict.fromkeys(("with_stack", "record_shapes", "profile_memory", "cprofile"), True)


@pytest.mark.parametrize(
    "config", [EVERYTHING | {"gzip": True}, long({"close": "stock"}), long({"detail": "light"})]
)
def test_a_trainer_imports_nothing_but_the_standard_library_and_no_decoy(tmp_path, config):
    body = """
        for _ in train(3000):
            if not os.environ["PROF_CONFIG_PATH"] or glob.glob("*/rank0.manifest"):
                break
        print(*footprint()[3])
    """
    config = config | {"start_step": 3, "active": 2, "sample_s": 0.2}
    plain, armed = (
        run(tmp_path / str(armed), body, armed=armed, imports="import torch._dynamo", config=config)
        for armed in (False, True)
    )
    assert armed[0] == 0 and "decoy" not in armed[1] and list(tmp_path.glob("True/*/rank0.pt*"))
    # torch's C++ loads this file of its own as it ends a profile with stacks.
    added = {*armed[1].split()} - {*plain[1].split(), "torch.profiler.python_tracer"}
    assert {name.partition(".")[0] for name in added} <= sys.stdlib_module_names
