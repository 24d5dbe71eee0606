"""A build of torch that is not listed is checked once, and gets a safe window if it fails."""

import json
import os
from pathlib import Path

from harness import cli, manifest_of, names, steps_in, warm_python

from stepscope.analysis import analyse

# It is the first thing that the job does, and so comes before its first model.
UNLISTED = """
import sys
load = sys.modules["stepscope.util.private_imports"].load
load("stepscope.job.native.proved").torch_release = lambda: "9.9"
sys.argv = sys.argv[1:]
exec(open(sys.argv[0]).read())
"""
CRASHES = """
import os
from stepscope.job.backends.gate_check import main
from stepscope.job.native.gate import ProfilerState
from stepscope.store.files import local_root
ProfilerState.take_over = lambda self: os.kill(os.getpid(), 11)
main(local_root())
"""


def unlisted(launch, **options):
    train = Path(__file__).parents[1] / "jobs/train.py"
    return launch(command=["-c", UNLISTED, train], **options).started()


def verdicts():
    return list(Path(os.environ["STEPSCOPE_LOCAL_DIR"]).glob("*/gate-*.json"))


def test_a_build_that_passes_is_recorded_in_full_and_checked_only_once(launch, tmp_path, unharmed):
    job = unlisted(launch)
    assert "aten::addmm" in names(job.capture(active=2), "cpu_op")
    (verdict,) = verdicts()
    written = verdict.stat().st_mtime_ns
    unharmed(job)
    later = unlisted(launch, folder=tmp_path / "later")
    assert manifest_of(later.capture())["backend"] == "kineto" and "helper" not in later.log
    assert verdict.stat().st_mtime_ns == written


def test_a_window_on_ascend_does_not_wait_for_the_check(on_npu):
    job = on_npu("""
        sys.modules["stepscope.job.native.gate_trust"].is_being_checked = lambda: True
    """).started()
    assert manifest_of(job.capture())["backend"] == "ascend"


def test_a_build_whose_check_crashes_gets_steps_phases_and_samples(launch, unharmed):
    warm_python(CRASHES)
    job = unlisted(launch)
    job.do("def slow(): time.sleep(0.1)\nbetween_steps = slow")
    done = cli("capture", job.control, "--steps", 3)
    assert "only steps, phases and stack samples" in done.stderr and "SIGSEGV" in job.output
    (trace,) = job.traces()
    report = analyse(trace)
    assert len(steps_in(trace)) == 3 and not names(trace, "cpu_op")
    assert report.phases_us["backward"] and report.findings[0].where[0].function == "slow"
    assert "SIGSEGV" in json.loads(verdicts()[0].read_text())["failure"]
    unharmed(job)
