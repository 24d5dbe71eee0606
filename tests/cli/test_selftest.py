"""`stepscope selftest` passes on a CPU, and fails on doubles that are broken."""

import json
import os
import socket
import subprocess
import sys

import pytest
from harness import TESTS, cli
from npu_harness import npu_variables

# A device that Kineto does not see, and a profiler whose stop changes the job's later numbers.
BROKEN = """
import sys
from stepscope.util.import_hooks import when_imported

def spoil(_):
    import async_device, torch
    async_device.install()
    torch.cuda.manual_seed_all = lambda seed: None
    stop = torch.autograd.profiler._run_on_profiler_stop
    def stop_and_spoil():
        draws.append(1)
        stop()
    draws, randn = [], torch.randn
    torch.randn = lambda *sizes, **options: randn(*sizes, **options) + len(draws)
    torch.autograd.profiler._run_on_profiler_stop = stop_and_spoil

if "stepscope.selftest.job" in sys.orig_argv:
    when_imported("torch", spoil)
"""


@pytest.mark.thorough
def test_it_passes_on_a_cpu():
    done = cli("selftest", "--json", CUDA_VISIBLE_DEVICES="")
    rows = {check["name"]: check["result"] for check in json.loads(done.stdout)["checks"]}
    assert done.returncode == 0, done.stdout
    for name in ("full window", "light window", "stock close", "same weights", "two ranks"):
        assert rows[name] == "passed"


@pytest.mark.long
def test_it_fails_on_a_broken_double(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(BROKEN)
    path = f"{tmp_path}:{TESTS / 'doubles'}"
    done = cli("selftest", "--json", PYTHONPATH=path, CUDA_VISIBLE_DEVICES="")
    outcome = json.loads(done.stdout)
    details = {c["name"]: c["detail"] for c in outcome["checks"] if c["result"] == "failed"}
    assert done.returncode == 1 and not outcome["passed"] and outcome["about"]["torch"]
    assert "no device events" in details["full window"]
    assert "the weights differ" in details["same weights"]
    assert socket.gethostname() not in done.stdout and "/stepscope-selftest" not in done.stdout


# The self-test compares times, so it is in the suite whose tests run one at a time.
@pytest.mark.slow
@pytest.mark.timeout(900)
def test_it_passes_on_torch_npu():
    command = [sys.executable, "-m", "stepscope", "selftest", "--json"]
    done = subprocess.run(command, env=os.environ | npu_variables(), capture_output=True, text=True)
    outcome = json.loads(done.stdout)
    assert outcome["passed"] and outcome["about"]["device"] == "npu", done.stderr
    assert all(check["name"] in done.stderr for check in outcome["checks"])
