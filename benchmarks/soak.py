"""Many windows under faults, in one training process: `soak.py [WINDOWS] [SEED]`.

Fails on a crash, a hang, a damaged trace, a request with no outcome, or a changed loss. Then takes
100 windows with no fault, and shows memory, threads and open files after 10 and after 100.
"""

import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil
from common import CLEAN, HERE, print_machine, print_table

sys.path.insert(0, str(HERE.parent / "tests"))
from harness import TRAIN, Job, steps_in

SETUP = """
import faults, threading
pause, last_step = 0.003, 10**9

def churn():
    while not finished.wait(0.002):
        faults.busy(10)

def fork():
    if (child := os.fork()) == 0:
        faults.busy(10)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0

def workers():
    list(torch.utils.data.DataLoader([0], num_workers=1, generator=torch.Generator(),
                                     multiprocessing_context="fork"))

def profile():
    with torch.profiler.profile() as theirs:
        torch.ones(2).cos()
    assert theirs.events()

def during(phase, action):
    global between_steps
    between_steps = faults.once_in(phase, action, operators=50)

finished = threading.Event()
threading.Thread(target=churn).start()
try:
    loop()
finally:
    finished.set()
"""
FAULTS = [
    "pass",
    *(
        f"during({p!r}, {a})"
        for p in ("recording", "writing")
        for a in ("fork", "workers", "profile")
    ),
    *(f"faults.break_backend({s!r})" for s in ("prepare", "enable", "step", "stop", "export")),
    *(
        f"during('recording', lambda: faults.break_folder('out', {h!r}))"
        for h in ("full", "read-only")
    ),
    "during('recording', lambda: __import__('shutil').rmtree('out', ignore_errors=True))",
    "faults.break_folder('control', 'read-only')",
]


def soak(job, windows, generator):
    outcomes = Counter()
    for _ in range(windows):
        job.do(f"faults.mend(); between_steps = lambda: None; {generator.choice(FAULTS)}")
        if generator.random() < 0.1:
            job.ask(misspelt=True)
        switches = ("with_stack", "record_shapes", "profile_memory", "gzip")
        config = {name: generator.random() < 0.5 for name in switches}
        config |= {"detail": generator.choice(["full", "full", "light"]), "active": 3}
        config |= {"close": generator.choice(["auto", "auto", "auto", "stock"]), "prof_dir": "out"}
        outcome = job.outcome(job.ask(warmup=generator.randrange(2), **config))
        outcomes[outcome["kind"]] += 1
        if outcome["trace"]:
            assert len(steps_in(outcome["trace"])) == 3 or "partial" in outcome["message"], outcome
            shutil.rmtree(Path(outcome["trace"]).parent)
        else:
            assert any(cause in outcome["message"] for cause in ("planted", "cannot write")), (
                outcome
            )
    return outcomes


def resources(job):
    job.do("import faults; between_steps = lambda: faults.busy(2000)")
    process = psutil.Process(job.process.pid)
    for window in range(1, 101):
        shutil.rmtree(job.capture(active=3, with_stack=True, record_shapes=True).parent)
        if window in (10, 100):
            time.sleep(1)
            rss = f"{process.memory_info().rss / 2**20:.1f} MB"
            yield window, rss, process.num_threads(), min(process.num_fds() for _ in range(20))


def main():
    windows, seed = (int(word) for word in [*sys.argv[1:], *["1000", "0"][len(sys.argv) - 1 :]])
    print_machine()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["STEPSCOPE_LOCAL_DIR"] = name
        job = Job(folder / "soak", [TRAIN, SETUP], {})
        try:
            outcomes = soak(job.started(), windows, random.Random(seed))
            job.finish()
            plain = [sys.executable, TRAIN, f"pause, last_step = 0, {len(job.losses)}"]
            subprocess.run(plain, cwd=folder, env=CLEAN, check=True)
            assert job.losses == (folder / "losses").read_text().split()
            print(f"{windows} windows {json.dumps(outcomes)}; {len(job.losses)} losses identical")
            job = Job(folder / "resources", [TRAIN], {})
            print_table(["Windows", "Resident", "Threads", "Open files"], resources(job.started()))
        finally:
            job.kill()


if __name__ == "__main__":
    main()
