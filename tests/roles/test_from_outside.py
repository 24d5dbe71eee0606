"""Processes that run no model, as the monitor finds, samples and loses them."""

import json
import os
import resource
import signal
from collections import Counter
from contextlib import suppress

import psutil
import pytest
from harness import TRAIN, cli, long, wait_for
from monitor_harness import has_ended, monitor_of, with_monitor

from stepscope.analysis import analyse
from stepscope.monitor.roles import process
from stepscope.store import samples

GRADERS = """
import multiprocessing
def call_tool(): time.sleep(0.3)
def grade(number, pipe):
    while order := pipe.recv():
        exec(order)
        pipe.send(None)
def start(number):
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.Process(target=grade, args=(number, theirs), daemon=True).start()
    return ours
pipes, order = list(map(start, range({}))), "pass"
def between_steps():
    for pipe in pipes: pipe.send(order)
    for pipe in pipes: pipe.recv()
"""
WITHOUT_AUSTIN = """
from importlib import metadata
def files(name): raise metadata.PackageNotFoundError(name)
metadata.files = files
"""


def graders(job, count):
    def find():
        found = [each for each in job.statuses(starting=True) if each["start_up_run"]]
        return len(found) == count and found

    return job.until(find, f"{count} workers")


def first_finding(job, kind):
    def find():
        return next((f for f in analyse(job.control).findings[:1] if f.kind == kind), None)

    return wait_for(find, f"a first finding of the kind {kind}", timeout=90)


def test_workers_are_named_captured_and_asked_for_their_stacks(launch):
    job = launch(GRADERS.format(2)).started()
    assert {(each["role"], each["health"]) for each in graders(job, 2)} == {("grade", "serving")}
    answer = json.loads(cli("capture", job.control, "--role", "grade", "--json").stdout)
    assert len(answer["roles"]["grade"]) == 2 and not answer["problems"]
    for path in answer["traces"]:
        assert "grade" in {frame.function for frame in samples.read(job.folder / path).job.frames}
    assert cli("stacks", job.control).stdout.count("grade (setup.py:") == 2


@pytest.mark.long
def test_the_slow_one_of_many_is_found_with_a_fixed_number_of_readers(launch):
    job = launch(GRADERS.format(40) + "order = 'number == 17 and call_tool()'").started()
    slow = sorted(each["pid"] for each in graders(job, 40))[17]
    found = first_finding(job, "straggler")
    assert f"process {slow} " in found.summary
    wait_for(lambda: "call_tool" in first_finding(job, "straggler").summary, timeout=60)
    assert len(monitor_of(job).children()) <= process.MOST_READERS + 1
    answer = json.loads(cli("capture", job.control, "--role", "grade", "--json").stdout)
    assert len(set(answer["traces"])) == 40


@pytest.mark.parametrize(
    ("order", "health", "said"),
    [
        ("raise KeyError('no such prompt')", "crashed", "no such prompt"),
        long("os.kill(os.getpid(), 9)", "killed", None),
        long("os._exit(3)", "crashed", "exit code 3"),
    ],
)
def test_the_ending_of_a_worker_is_told(launch, order, health, said):
    job = launch(GRADERS.format(1)).started()
    (worker,) = graders(job, 1)
    job.do(f"pipes[0].send({order!r}); time.sleep(600)", wait=False)
    job.until(lambda: graders(job, 1)[0]["health"] == health)
    crash = graders(job, 1)[0]["crash"]
    assert said in crash["message"] if said else crash is None
    found = first_finding(job, "crash" if said else "killed")
    assert f"process {worker['pid']} " in found.summary


def test_without_austin_a_job_is_captured_and_its_workers_are_still_followed(launch, tmp_path):
    command = with_monitor(tmp_path, WITHOUT_AUSTIN, GRADERS.format(2))
    job = launch(command=command).started()
    assert all("austin-dist is not installed" in each["sampling"] for each in graders(job, 2))
    assert job.capture().exists() and monitor_of(job).children() == []
    job.until(lambda: "austin-dist is not installed" in (job.status()["sampling"] or ""))
    job.until(lambda: job.status()["stack"])
    assert Counter(each.name for each in analyse(job.control).roles)["worker"] == 1


def test_a_node_with_no_model_is_watched_only_on_request(launch, tmp_path):
    (script := tmp_path / "serve.py").write_text(
        "import os, time\nwhile not os.path.exists('stop'): time.sleep(0.05)\n"
        "print(os.listdir('/proc/self/task') == [str(os.getpid())]); raise OSError('no port')"
    )
    unasked = launch(command=[script], folder=tmp_path / "unasked", cold=True)
    job = launch(command=[script], folder=tmp_path / "asked", cold=True, STEPSCOPE_ROLE="grader")
    assert graders(job, 1)[0]["role"] == "grader" and not unasked.control.exists()
    (job.folder / "stop").touch()
    assert job.wait() == 1 and "True" in job.output
    assert "no port" in first_finding(job, "crash").summary


@pytest.mark.long
def test_a_driver_that_outlives_its_trainer_is_no_trouble(launch, tmp_path):
    (script := tmp_path / "driver.py").write_text(
        "import subprocess, sys, time\n"
        f"subprocess.Popen([sys.executable, {str(TRAIN)!r}, 'last_step = 200']), time.sleep(600)"
    )
    job = launch(command=[script], cold=True)
    job.until(lambda: any(s["health"] == "unwatched" for s in job.statuses(starting=True)))
    assert not {"crash", "killed", "hang"} & {f.kind for f in analyse(job.control).findings}


def test_unrelated_jobs_in_one_folder_have_a_monitor_each(launch, tmp_path):
    shared = {"PROF_CONFIG_PATH": tmp_path / "control"}
    jobs = [launch(folder=tmp_path / name, **shared).started() for name in "ab"]
    assert len({job.status()["monitor"] for job in jobs}) == 2


@pytest.mark.thorough
def test_a_reader_that_crashes_leaves_no_core_and_is_replaced(launch):
    job = launch(GRADERS.format(1), WARM_MONITOR="").started()
    (worker,), monitor = graders(job, 1), monitor_of(job)

    def reader_of(pid):
        with suppress(psutil.NoSuchProcess):  # The one that has crashed may be just ending.
            return next((c for c in monitor.children() if f"--pid={pid}" in c.cmdline()), None)

    reader = job.until(lambda: reader_of(worker["pid"]))
    assert reader.rlimit(resource.RLIMIT_CORE)[0] <= 1
    reader.send_signal(signal.SIGSEGV)
    job.until(lambda: has_ended(reader) and reader_of(worker["pid"]))
    job.do("def elsewhere(): time.sleep(600)\nelsewhere()", wait=False)
    job.until(lambda: "elsewhere" in str(job.status()["stack"]))


@pytest.mark.long
def test_the_worker_that_was_killed_is_told_from_those_that_its_pool_has_ended(launch):
    job = launch(
        """
        from concurrent.futures import ProcessPoolExecutor
        pool = ProcessPoolExecutor(4)
        def between_steps(): list(pool.map(time.sleep, [0.01] * 4))
        """
    ).started()
    os.kill(pid := max(each["pid"] for each in graders(job, 4)), signal.SIGKILL)
    assert job.wait() == 1
    wait_for(lambda: all(each["ended_at"] for each in job.statuses(starting=True)))
    found = first_finding(job, "killed")
    assert f"process {pid} " in found.summary or "may not have been the first" in found.evidence


@pytest.mark.long
def test_the_trainings_of_a_sweep_are_separate_jobs(launch, tmp_path):
    (script := tmp_path / "sweep.py").write_text(
        "import subprocess, sys\n"
        f"for _ in 'ab': subprocess.run([sys.executable, {str(TRAIN)!r}, 'last_step = 20'])"
    )
    job = launch(command=[script], cold=True)
    assert job.wait() == 0
    assert len({status["whole_job"] for status in job.statuses()}) == 2
