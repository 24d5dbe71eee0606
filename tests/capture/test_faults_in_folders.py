import os
import random
import shutil
import time
from pathlib import Path

import pytest
from harness import steps_in, write_config
from monitor_harness import with_monitor

BREAKABLE = "import broken_folders as faults"
CAUSES = {"full": "No space left on device", "read-only": "Read-only file system"}


@pytest.fixture
def job(launch, tmp_path):
    return launch(command=with_monitor(tmp_path, BREAKABLE, BREAKABLE)).started()


def warned(job, text):
    job.until(lambda: any(text in warning for warning in job.status()["warnings"]), text)
    job.until(lambda: text in job.log, text)


def test_an_output_folder_that_is_full_read_only_or_deleted(job, unharmed):
    for how, cause in CAUSES.items():
        request = job.ask(prof_dir="out", active=50)
        job.outcome(request, ["opened"])
        job.do(f"faults.break_folder('out', {how!r})")
        outcome = job.outcome(request)
        assert outcome["kind"] == "failed" and cause in outcome["message"] and cause in job.log
        assert len(steps_in(outcome["message"].partition("kept at ")[2])) == 50

        outcome = job.outcome(job.ask(prof_dir="out"))
        assert outcome["kind"] == "refused" and cause in outcome["message"]
        job.do("faults.mend()")

    request = job.ask(prof_dir="out", active=50)
    job.outcome(request, ["opened"])
    shutil.rmtree(job.folder / "out")
    assert len(steps_in(job.trace(request))) == 50

    os.mkfifo(job.folder / "fifo")
    assert job.outcome(job.ask(prof_dir="fifo"))["kind"] == "refused"
    unharmed(job, prof_dir="out")


@pytest.mark.long
def test_an_output_folder_that_hangs(job, unharmed):
    request = job.ask(prof_dir="out", active=50)
    job.outcome(request, ["opened"])
    job.do("faults.break_folder('out', 'hung')")
    assert "does not answer" in job.outcome(job.ask(prof_dir="out"))["message"]
    warned(job, "does not answer. Until it does, the trace is at")
    unharmed(job, prof_dir="elsewhere")
    kept = job.outcome(request)["message"].partition("the trace is at ")[2]
    assert len(steps_in(kept)) == 50


def test_a_control_folder_that_is_full_read_only_deleted_or_hung(job, unharmed):
    for how, cause in CAUSES.items():
        job.do(f"faults.break_folder('control', {how!r})")
        assert steps_in(job.capture())
        warned(job, cause)
        job.do("faults.mend()")

    job.control.rename(job.folder / "gone")
    job.until(job.control.exists)
    warned(job, "was deleted")

    os.mkfifo(job.control / "profiler_config.json")
    warned(job, "Not a regular file")

    job.do("faults.break_folder('control', 'hung')")
    steps = len(job.losses)
    job.until(lambda: len(job.losses) > steps + 250)
    job.do("faults.mend()")
    warned(job, "did not answer for")
    unharmed(job)


@pytest.mark.thorough
def test_a_control_folder_that_hangs_from_launch_to_exit(launch, tmp_path, true_losses):
    hung = f"{BREAKABLE}; faults.break_folder('control', 'hung')"
    job = launch(command=with_monitor(tmp_path, hung, "last_step = 30"))
    assert job.wait() == 0
    assert job.losses == true_losses(30)
    assert "does not answer" in job.output


def test_a_local_disk_that_takes_only_part_of_the_trace(job, unharmed):
    job.do("import resource as r; r.setrlimit(r.RLIMIT_FSIZE, (200_000, -1))")
    assert "could not write the whole trace" in job.outcome(job.ask(active=20))["message"]
    assert not job.traces()
    job.do("r.setrlimit(r.RLIMIT_FSIZE, (-1, -1))")
    unharmed(job)


@pytest.mark.long
def test_a_thousand_edits(job, unharmed):
    choices = [
        b'{"start_step": -1}',
        b'{"start_step": -1, "with_stack": true}',
        b"{",
        b'{"a": 1}',
        b"",
    ]
    generator = random.Random(0)
    for _ in range(1000):
        content = generator.choice(choices)
        if generator.random() < 0.5:
            write_config(job.control, content)
        else:
            Path(job.control, "profiler_config.json").write_bytes(content)
        time.sleep(0.008)
    unharmed(job)
    assert 'unknown key "a"' in job.log
    assert all(steps_in(trace) for trace in job.traces())
