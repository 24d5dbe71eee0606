"""Runs all that needs a real device, within a time limit, and writes one result file.

The parts run one after another, since they would disturb each other's times on one device. A part
that reaches its limit is stopped, and counts as failed. The file is kept up to date as they run.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from common import CLEAN, HERE, simulated_device

VERSION = 1
# Healthy, a starving device, and work beside training. Each has 25 s of fixed waits at most.
JOBS = ("reads_every_fifth_loss", "python_after_a_sync", "metric")
SAVE_EVERY_S = 2
ABOUT = """
import json, sys, torch
runtime = getattr(torch, sys.argv[1])
name = getattr(runtime, "get_device_name", lambda: sys.argv[1])()
print(json.dumps({"card": name, "count": runtime.device_count(), "torch": torch.__version__,
                  "cuda": torch.version.cuda, "python": sys.version.split()[0]}))
"""


def parts(device, jobs):
    """Gives each part's arguments for Python, and its limit in seconds. These add up to 530.

    Whether we harm a job comes first, and then whether we record it rightly.
    """
    tests = ["-m", "pytest", "-v", "-m", "not slow", "--timeout=80", "-n", min(os.cpu_count(), 8)]
    found = {
        "differential": ([HERE / "soak.py", 4, "--device", device, "--parallel", 4], 80),
        "selftest": (["-m", "stepscope", "selftest", "--json"], 190),
        "tests": ([*tests, "tests/backends/test_hardware.py"], 120),
        "findings": ([HERE / "device_findings.py", "--device", device, *jobs], 140),
    }
    return {name: part for name, part in found.items() if device != "cpu" or name != "findings"}


def run(arguments, limit_s, environ):
    """Yields the part's state every few seconds, and at last how it has ended."""
    began = time.monotonic()
    with tempfile.NamedTemporaryFile("ab") as output:

        def state(result):
            said = Path(output.name).read_bytes().decode(errors="replace")[-20_000:]
            return {"result": result, "seconds": round(time.monotonic() - began), "output": said}

        streams = {"stdout": output, "stderr": output, "start_new_session": True}
        command = [sys.executable, *map(str, arguments)]
        process = subprocess.Popen(command, cwd=HERE.parent, env=environ, **streams)
        while process.poll() is None and time.monotonic() < began + limit_s:
            yield state("running")
            with suppress(subprocess.TimeoutExpired):
                process.wait(SAVE_EVERY_S)
        result = {0: "passed", None: "timed out"}.get(process.returncode, "failed")
        # An interrupt lets a part end the jobs that it has started in sessions of their own.
        for number in (signal.SIGINT, signal.SIGKILL):
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, number)
                process.wait(2)
        yield state(result)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=JOBS, help="of on_device/, for the findings")
    parser.add_argument("--device", choices=["cuda", "sim", "cpu"], default="cuda")
    parser.add_argument("--out", type=Path, default=Path("hardware.json"))
    parser.add_argument("--patience", type=float, default=1, help="a factor on every time limit")
    options = parser.parse_args()
    environ = CLEAN | {"DEVICE": options.device, "PYTHONUNBUFFERED": "1"}
    environ |= simulated_device() if options.device == "sim" else {}
    about = subprocess.run(
        [sys.executable, "-c", ABOUT, options.device], env=environ, capture_output=True, text=True
    )
    if about.returncode:
        sys.exit(f"torch cannot use {options.device}: {about.stderr.splitlines()[-1]}")
    results = {"version": VERSION, "about": json.loads(about.stdout), "parts": {}}
    for name, (arguments, limit_s) in parts(options.device, options.jobs).items():
        for part in run(arguments, options.patience * limit_s, environ):
            results["parts"][name] = part
            (unfinished := options.out.with_suffix(".part")).write_text(
                json.dumps(results, indent=1)
            )
            unfinished.replace(options.out)
        print(f"{name}: {part['result']} in {part['seconds']} s", flush=True)
    return any(part["result"] != "passed" for part in results["parts"].values())


if __name__ == "__main__":
    sys.exit(main())
