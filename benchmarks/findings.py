"""Whether a default capture's first finding names the planted fault, and its saving is right.

Each job of `planted/` runs armed and is captured with no flag. Then it runs with the fault left
out, which gives the true saving. With --peers, py-spy and TraceML get the same jobs.
Needs `pip install torchvision py-spy traceml-ai`.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path

from common import CLEAN, HERE, print_machine, print_table

from stepscope.analysis import analyse

PLANTED = HERE / "planted"
BIN = Path(sys.executable).parent
WARM_UP_STEPS, MEASURE_S = 12, 5


def load_cases():
    sys.path.insert(0, str(PLANTED))
    for script in sorted(PLANTED.glob("*.py")):
        import_module(script.stem)
    return sys.modules["cases"].CASES


def step_ends(folder):
    with suppress(FileNotFoundError):
        return [float(line) for line in (folder / "steps").read_text().splitlines()]
    return []


@contextmanager
def running(command, folder, **environ):
    """Yields once it has warmed up."""
    folder.mkdir(parents=True)
    with open(folder / "output", "wb") as output:
        streams = {"stdout": output, "stderr": output}
        job = subprocess.Popen(
            command, cwd=folder, env=CLEAN | environ, start_new_session=True, **streams
        )
    try:
        while len(step_ends(folder)) < WARM_UP_STEPS:
            assert job.poll() is None, (folder / "output").read_text()
            time.sleep(0.1)
        yield job
    finally:
        with suppress(ProcessLookupError):
            os.killpg(job.pid, signal.SIGKILL)
        job.wait()


def mean_step_us(folder):
    first = len(step_ends(folder)) - 1
    time.sleep(MEASURE_S)
    ends = step_ends(folder)[first:]
    return (ends[-1] - ends[0]) / (len(ends) - 1) * 1e6


def ours(command, case, folder):
    """Leaves the capture in the folder, with the true saving."""
    with running(command, folder / "armed", PROF_CONFIG_PATH="control"):
        capture = [sys.executable, "-m", "stepscope", "capture", "control", "--no-report"]
        subprocess.run(capture, cwd=folder / "armed", check=True, capture_output=True)
        if case.healthy:
            return
        slow_us = mean_step_us(folder / "armed")
    with running(command, folder / "fixed", FIXED="1"):
        (folder / "saving").write_text(str(slow_us - mean_step_us(folder / "fixed")))


def is_named(case, finding):
    if case.function is None:
        return finding.kind == case.kind
    return bool(finding.where) and finding.where[0].function == case.function


def py_spy(command, case, folder):
    """Whether the function has 15% of a thread's samples. A reader must still pick it out."""
    if case.function is None:
        return False
    with running(command, folder / "py-spy") as job:
        record = ["record", "--pid", str(job.pid), "-d", "3", "-f", "raw", "-o", folder / "spy"]
        options = ["--idle", "--subprocesses", "--threads", "--nonblocking"]
        subprocess.run([BIN / "py-spy", *record, *options], check=True, capture_output=True)
    everything, there = Counter(), Counter()
    for line in (folder / "spy").read_text().splitlines():
        stack, _, count = line.rpartition(" ")
        thread = next(frame for frame in stack.split(";")[::-1] if frame.startswith("thread "))
        everything[thread] += int(count)
        name = case.function.rpartition(".")[2]
        there[thread] += int(count) * bool(
            re.search(rf"[;.]{name} \({Path(command[1]).name}:", stack)
        )
    return any(there[thread] >= 0.15 * count for thread, count in everything.items())


def traceml(command, folder):
    """Its primary diagnosis."""
    launcher = [BIN / "traceml", "run", command[1], "--args", command[2]]
    style = "framework" if Path(command[1]).name.startswith("with_") else "plain"
    with running(launcher, folder / "traceml", WITH_TRACEML=style) as job:
        deadline = time.monotonic() + 30
        while len(step_ends(folder / "traceml")) < 60 and time.monotonic() < deadline:
            time.sleep(0.2)
        (folder / "traceml/stop").touch()
        job.wait(120)
    (summary,) = folder.glob("traceml/**/final_summary.json")
    return json.loads(summary.read_text())["primary_diagnosis"]["kind"]


def score(name, case, root, options):
    command, folder = [sys.executable, case.run.__code__.co_filename, name], root / name
    if options.peers:
        verdict = traceml(command, folder)
        return name, "-" if case.healthy else py_spy(command, case, folder), verdict
    if not folder.exists():
        ours(command, case, folder)
    findings = analyse(folder / "armed").findings
    first = findings[0] if findings else None
    if case.healthy:
        return name, first is None, "-", first.summary if first else ""
    right = first is not None and is_named(case, first)
    ratio = (first.saving_us or 0) / float((folder / "saving").read_text()) if right else None
    return name, right, "-" if ratio is None else round(ratio, 2), first.summary if first else ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="jobs, or files of jobs (default: all)")
    parser.add_argument("--keep", type=Path, help="keep the captures here, and use those it has")
    parser.add_argument("--peers", action="store_true")
    options = parser.parse_args()
    print_machine()
    cases = {
        name: case
        for name, case in load_cases().items()
        if not options.names or {name, case.run.__module__} & set(options.names)
    }
    rows = []

    def scores(root):
        for name, case in cases.items():
            rows.append(score(name, case, root, options))
            yield rows[-1]

    header = ["Job", "Right", "Predicted saving, of the true one", "First finding"]
    with tempfile.TemporaryDirectory() as temporary:
        root = (options.keep or Path(temporary)).absolute()
        print_table(
            ["Job", "In py-spy's stacks", "TraceML"] if options.peers else header, scores(root)
        )
    faults = [row for row in rows if not cases[row[0]].healthy]
    print(f"\n{sum(row[1] for row in faults)} of {len(faults)} faults")
    if not options.peers:
        near = sum(row[1] and abs(row[2] - 1) <= 0.25 for row in faults)
        quiet = [row[1] for row in rows if cases[row[0]].healthy]
        print(f"{near} savings within 25%; {sum(quiet)} of {len(quiet)} healthy jobs raise nothing")


if __name__ == "__main__":
    main()
