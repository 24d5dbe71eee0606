"""An armed process that runs a model and never steps."""

import json
import re
import time
from pathlib import Path

import pytest
from harness import TESTS, TRAIN, cli, names, steps_in, write_config

from stepscope.analysis import analyse

SERVE = TESTS / "jobs/serve.py"


def serving(launch, *arguments, **options):
    job = launch(command=[SERVE, *arguments], **options)
    job.until(lambda: job.statuses(starting=True))
    return job


def by_the_clock(job, seconds=2):
    done = cli("capture", job.control, "--seconds", seconds, "--json")
    assert done.returncode == 0, done.stdout
    (saved,) = json.loads(done.stdout)["traces"]
    return saved, analyse(Path(saved).parent)


def ends_with_one_answer(job):
    (job.folder / "stop").touch()
    assert job.wait() == 0 and re.search(r"answers \{[\d.]+\}", job.output)
    assert "stepscope:" not in job.output


@pytest.mark.parametrize(("how", "fault"), [("loop", "tokenize"), ("threads", "fetch_features")])
def test_a_capture_by_the_clock_samples_the_function_and_has_operators(launch, how, fault):
    job = serving(launch, how, fault)
    trace, report = by_the_clock(job)
    assert any(place.name.startswith(fault) for place in report.processes[0].places)
    assert how == "threads" or "aten::addmm" in names(trace, "cpu_op")
    assert str(Path(trace).parent) in cli("status", job.control).stdout
    ends_with_one_answer(job)


@pytest.mark.long
def test_waiting_for_requests_is_neither_a_fault_nor_a_hang(launch):
    job = serving(launch, "idle", "none")
    assert "work (" in cli("stacks", job.control).stdout
    _, report = by_the_clock(job, 1)
    assert "--seconds" in cli("capture", job.control, "--timeout", 3).stderr
    assert report.findings == [] and "no module was called" in " ".join(report.notes)
    assert job.statuses(starting=True)[0]["health"] == "starting"
    ends_with_one_answer(job)


@pytest.mark.long
def test_with_a_named_step_an_idle_event_loop_waits_for_requests(launch):
    job = launch(command=[SERVE, "asyncio", "none"], STEPSCOPE_STEP="serve:handle", cold=True)
    report = analyse(job.started().capture(active=5, sample_s=2).parent)
    assert report.ranks[0].sampled.activities_us["waiting_for_requests"] > 0


@pytest.mark.long
def test_a_capture_by_the_clock_lets_a_job_finish_its_set_up(launch, tmp_path):
    (script := tmp_path / "late.py").write_text(
        "import runpy, time, torch; torch.nn.Linear(1, 1); time.sleep(5); "
        f"runpy.run_path({str(TRAIN)!r})"
    )
    done = cli("capture", launch(command=[script]).control, "--seconds", 1, "--no-report")
    assert len(steps_in(done.stdout.strip())) > 3


def test_a_server_may_end_during_the_capture(launch):
    job = serving(launch, "queue", "none")
    write_config(job.control, {"start_step": -1, "seconds": 100})
    job.until(lambda: job.statuses(starting=True)[0]["state"] == "recording")
    ends_with_one_answer(job)
    assert job.statuses(starting=True)[0]["outcomes"][-1]["kind"] == "saved"


@pytest.mark.long
def test_a_job_that_begins_to_step_during_the_capture(launch, unharmed):
    job = launch(
        """
        with torch.random.fork_rng():
            while not os.path.exists("go"):
                model(torch.ones(8)), time.sleep(0.01)
        """
    )
    write_config(job.control, {"start_step": -1, "seconds": 100})
    job.until(lambda: any(s["state"] == "recording" for s in job.statuses(starting=True)))
    (job.folder / "go").touch()
    unharmed(job.started())


def test_a_server_beside_a_training_job_is_one_of_its_roles(job, launch, tmp_path):
    launch(command=[SERVE, "idle", "none"], folder=tmp_path / "s", PROF_CONFIG_PATH=job.control)
    job.until(lambda: len(job.statuses(starting=True)) == 2)
    assert {status["role"] for status in job.statuses(starting=True)} == {"train", "serve"}
    trace, samples = cli("capture", job.control, "--no-report").stdout.split()
    assert len(steps_in(trace)) == 3 and samples.endswith(".samples")


def test_a_process_is_listed_all_through_its_first_step(launch):
    job = launch("""
        model(torch.ones(8))
        while not os.path.exists("go"):
            time.sleep(0.01)
    """)
    job.until(lambda: job.statuses(starting=True))
    (job.folder / "go").touch()
    # It looks with no pause, since a gap would last only milliseconds.
    deadline, listed = time.monotonic() + 60, ["starting"]
    while any("starting" in name for name in listed) and time.monotonic() < deadline:
        listed = [path.name for path in job.control.glob("status/*.json")]
    assert len(listed) == 1 and "starting" not in listed[0]
