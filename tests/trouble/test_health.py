"""Pauses that are no hang, beside hangs that look like work."""

import os
import signal
import time

import pytest
from harness import TESTS, cli, long, wait_for, write_config
from jupyter_client.manager import start_new_kernel
from stored_roles import status, store

from stepscope.analysis import analyse
from stepscope.classify.health import read_statuses
from stepscope.store.control import ControlFolder

PAUSES = TESTS / "jobs/pauses.py"


def health_after(job, seconds):
    def found():
        now = job.status()
        return now and now["updated"] - (now["last_step_at"] or time.time()) > seconds and now

    return job.until(found)["health"]


@pytest.mark.parametrize(
    ("pause", "health"),
    [
        ("evaluates_with_long_waits", "busy"),
        ("waits_for_input", "waiting_for_input"),
        long("writes_slowly", "saving"),
        long("starts_workers", "starting_workers"),
        long("sits_in_a_debugger", "debugging"),
        long("scores_in_python", "busy"),
        long("scores_on_a_thread", "busy"),
        long("scores_in_a_child", "busy"),
        long("compresses", "busy"),
        long("fills_a_buffer", "busy"),
        long("awaits_many_calls", "busy"),
        long("waits_for_an_old_worker", "busy"),
    ],
)
def test_a_pause_with_a_reason_is_no_hang(launch, pause, health):
    job = launch(command=[PAUSES, pause])
    assert health_after(job, 8) == health
    report = analyse(job.control)
    assert report.pause and "hang" not in [finding.kind for finding in report.findings]
    job.kill()
    assert analyse(job.control).findings[0].kind == "killed"


@pytest.mark.parametrize(
    "fault",
    [
        "spins_on_a_queue",
        "polls",
        *map(long, ["spins", "spins_in_the_model", "spins_in_native_code", "spins_on_a_thread"]),
        *map(long, ["spins_in_a_worker", "blocks_in_a_loop"]),
    ],
)
def test_a_hang_that_spins_or_polls_is_one(launch, fault):
    job = launch(command=[PAUSES, fault])
    job.until(lambda: (job.status() or {}).get("health") == "stalled")
    assert analyse(job.control).findings[0].kind == "hang"


@pytest.mark.long
def test_a_pools_worker_is_idle_between_two_trainings(launch):
    job = launch("""
        import multiprocessing
        last_step = 20
        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.apply(loop)
            time.sleep(999)
    """)
    job.until(lambda: [each["health"] for each in job.statuses()] == ["idle"])


@pytest.mark.thorough
def test_a_suspended_job_is_not_stalled_then_or_afterwards(job):
    job.until(lambda: job.status()["step"] > 20)
    os.kill(job.process.pid, signal.SIGSTOP)
    assert health_after(job, 6) == "suspended"
    assert cli("jobs", job.control, "--check").returncode == 0
    os.kill(job.process.pid, signal.SIGCONT)
    job.finish()


def test_nodes_that_were_suspended_with_their_monitors_are_not_killed(tmp_path):
    alike = {"steps": 9, "run": "20260101-000000-000002", "world_size": 2}
    alike["updated"] = time.time() - 7200
    store(tmp_path, status(2, "a", health="suspended", **alike), status(3, "a", rank=1, **alike))
    assert [each.health for each in read_statuses(ControlFolder(tmp_path))[0]] == ["suspended"] * 2


@pytest.mark.long
def test_a_quiet_start_up_is_a_hang_only_after_hang_s(launch, tmp_path):
    write_config(tmp_path / "control", {"hang_s": 15})
    job = launch("time.sleep(999)")
    (first,) = job.until(lambda: [s for s in job.statuses(starting=True) if s["stack"]])
    assert "The job is starting" in cli("report", job.control).stdout
    (last,) = job.until(
        lambda: [s for s in job.statuses(starting=True) if s["health"] == "stalled"]
    )
    assert last["updated"] - first["watched_from"] > 14


def test_a_notebook_is_idle_between_cells_and_a_cells_exception_is_a_crash(tmp_path):
    environ = os.environ | {"PROF_CONFIG_PATH": str(tmp_path), "STEPSCOPE_STEP": "json:dumps"}
    environ["IPYTHONDIR"] = str(tmp_path / "ipython")
    manager, client = start_new_kernel(env=environ, startup_timeout=200)
    trains = "import json, time\nfor _ in range(30): json.dumps(time.sleep(0.01))\n"

    def health_after(cell, health):
        client.execute_interactive(cell, output_hook=lambda message: None)
        wait_for(lambda: [s.health for s in read_statuses(ControlFolder(tmp_path))[0]] == [health])

    try:
        health_after(trains, "idle")
        wait_for(lambda: (run := analyse(tmp_path).run) and "idle" in [p.name for p in run.parts])
        assert "select" not in " ".join(each.summary for each in analyse(tmp_path).findings)
        health_after(trains + "{}['accuracy']", "crashed")
        assert "KeyError: 'accuracy'" in analyse(tmp_path).findings[0].summary
        health_after("1", "idle")
    finally:
        client.stop_channels()
        manager.shutdown_kernel()
