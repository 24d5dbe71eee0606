"""Whether the first finding gives the cause of trouble that others have reported in public.

Each job of `reported/` runs armed, with its fault and without. It is asked by the run's report, and
by a default capture if that misses. Needs `pip install lightning tensorboard`.
"""

import argparse
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from importlib import import_module
from pathlib import Path

from common import CLEAN, HERE, print_machine, print_table

RUN_S = 21


def load_cases():
    sys.path.insert(0, str(HERE / "reported"))
    for script in sorted(HERE.glob("reported/in_*.py")):
        import_module(script.stem)
    return sys.modules["rebuilt"].CASES


def end(job):
    with suppress(ProcessLookupError):
        os.killpg(job.pid, signal.SIGKILL)
    job.wait()


def first_finding(path):
    findings = json.loads(path.read_text())["findings"] if path.exists() else []
    return findings[0] if findings else {}


def is_right(case, path):
    finding = first_finding(path)
    text = " ".join(str(finding.get(part, "")) for part in ("summary", "evidence", "remedy"))
    return bool(re.match(case.cause, text))


def ask(case, fixed, folder):
    """Leaves the reports in the folder, with the control folder and the capture behind them."""

    def stepscope(*arguments, into=None):
        command = [sys.executable, "-m", "stepscope", *arguments]
        done = subprocess.run(command, cwd=folder, env=CLEAN, capture_output=True, text=True)
        if done.returncode:
            with (folder / "errors").open("a") as errors:
                errors.write(done.stderr)
        elif into:
            (folder / into).write_text(done.stdout)

    (folder / "control").mkdir(parents=True)
    command = [sys.executable, case.run.__code__.co_filename, case.run.__name__] + ["fixed"] * fixed
    environ = CLEAN | {"PROF_CONFIG_PATH": "control", "OMP_NUM_THREADS": "1"}
    with ExitStack() as undo:
        output, jobs = undo.enter_context((folder / "output").open("wb")), []
        options = {"stdout": output, "stderr": output, "start_new_session": True}
        for rank in range(case.ranks):
            own = {"RANK": str(rank), "WORLD_SIZE": str(case.ranks)} if case.ranks > 1 else {}
            jobs.append(subprocess.Popen(command, cwd=folder, env=environ | own, **options))
            undo.callback(end, jobs[-1])
        with suppress(subprocess.TimeoutExpired):
            jobs[0].wait(RUN_S)
            time.sleep(1)  # The monitor writes how the job has ended.
        stepscope("report", "control", "--json", into="run.json")
        # The control folder itself will read as a job that was killed.
        shutil.copytree(folder / "control", folder / "asked", ignore=shutil.ignore_patterns(".*"))
        if not fixed and jobs[0].poll() is None and not is_right(case, folder / "run.json"):
            stepscope("capture", "control", "--no-report", "--timeout", "15")
            for capture in folder.glob("*-step*"):
                stepscope("report", capture.name, "--json", into="capture.json")


def verdict(case, fixed, folder):
    """Gives the outcome, and the summary that it rests on."""
    run, capture = folder / "run.json", folder / "capture.json"
    if fixed:
        claim = first_finding(run).get("claim")
        outcome = "false alarm" if claim else "quiet" if run.exists() else "no report"
        outcome = "another cost" if claim == "cost" and not is_right(case, run) else outcome
    elif is_right(case, run):
        outcome = "right by run"
    else:
        outcome = "right by capture" if is_right(case, capture) else "missed"
    return outcome, (first_finding(capture) or first_finding(run)).get("summary", "")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="jobs, or files of jobs (default: all)")
    parser.add_argument("--keep", type=Path, help="keep the evidence here, and use what it has")
    parser.add_argument("--parallel", type=int, default=1, help="jobs of one rank to run at once")
    options = parser.parse_args()
    print_machine()
    runs = [
        (name + "-fixed" * fixed, case, fixed)
        for fixed in (False, True)
        for name, case in load_cases().items()
        if not options.names or {name, case.run.__module__} & set(options.names)
    ]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary:
        root = (options.keep or Path(temporary)).absolute()
        due = [(case, fixed, root / name) for name, case, fixed in runs]
        due = [run for run in due if not run[2].exists()]
        for alone in (False, True):
            with ThreadPoolExecutor(1 if alone else options.parallel) as pool:
                list(pool.map(lambda run: ask(*run), [r for r in due if (r[0].ranks > 1) == alone]))
        rows = [(name, *verdict(case, fixed, root / name)) for name, case, fixed in runs]
    print_table(["Job", "Outcome", "First finding"], rows)
    outcomes = Counter(row[1] for row in rows)
    print("\n" + ", ".join(f"{n} {outcome}" for outcome, n in outcomes.most_common()))
    return any(outcomes[bad] for bad in ("missed", "false alarm", "no report"))


if __name__ == "__main__":
    sys.exit(main())
