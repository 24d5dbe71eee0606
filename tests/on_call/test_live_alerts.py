"""The alerts of real jobs."""

import json
import os
import subprocess
import sys
import time

import psutil
import pytest
from harness import cli, wait_for
from rank_harness import forked_ranks, until_ranks
from receiver import Receiver

LIGHT = """
import os, sys, time
def step():
    time.sleep(0.01)
for _ in range(60):
    step()
"""
TIMER = """
import signal, threading
def after(seconds, function, *arguments):
    timer = threading.Timer(seconds, function, arguments)
    timer.daemon = True
    timer.start()
"""
IN_A_CONTAINER = ["unshare", "--pid", "--fork", "--mount-proc"]


@pytest.fixture
def contained(tmp_path):
    """Runs a script with no torch as the first process of a container."""
    if subprocess.run([*IN_A_CONTAINER, "true"], capture_output=True).returncode:
        pytest.skip("needs the right to make a pid namespace")

    def run(ending, control="control", **environ):
        (tmp_path / "main.py").write_text(LIGHT + ending)
        environ |= {"PROF_CONFIG_PATH": control, "STEPSCOPE_STEP": "__main__:step"}
        command = [*IN_A_CONTAINER, sys.executable, "main.py"]
        return subprocess.run(command, cwd=tmp_path, env=os.environ | environ).returncode

    return run


def test_a_crash_goes_to_its_own_jobs_receiver_with_no_secret(launch, chat, tmp_path):
    error = "raise OSError('postgres://me:hunter2@db took ' + os.environ['DB_KEY'])"
    with Receiver() as other:
        job = launch(STEPSCOPE_ALERT_URL=chat.url, DB_KEY="x7Qp-2Lm").started()
        job.do(error, wait=False)
        assert job.wait() == 1
        wait_for(lambda: chat.messages)
        environ = {"PROF_CONFIG_PATH": job.control, "STEPSCOPE_ALERT_URL": other.url}
        assert launch("{}['own']", folder=tmp_path / "other", **environ).wait() == 1
        wait_for(lambda: other.messages)
    assert ["OSError" in text for text in other.seen("text") + chat.seen("text")] == [False, True]
    stored = b"".join(path.read_bytes() for path in job.control.rglob("*") if path.is_file())
    for secret in ("hunter2", "x7Qp-2Lm", "s3cr3t"):
        assert secret.encode() not in stored and secret not in json.dumps(chat.messages)


@pytest.mark.parametrize("ending", ["sys.exit(3)", "os._exit(3)"])
def test_a_container_ends_after_its_alert_and_its_mirror(contained, chat, tmp_path, ending):
    mirror = f"file://{tmp_path}/mirror"
    assert contained(ending, STEPSCOPE_ALERT_URL=chat.url, STEPSCOPE_MIRROR=mirror) == 3
    assert ["exit code 3" in text for text in chat.seen("summary")] == [True]
    assert "exit code 3" in cli("report", mirror).stdout
    assert (tmp_path / "mirror").stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize(
    ("ending", "code"),
    [
        ("after(0, os._exit, 17); time.sleep(0.3); open('went on', 'w')", 17),
        ("after(0.6, open, 'went on', 'w'); signal.alarm(1); 1 / 0", 1),
    ],
    ids=["os._exit on a thread", "an exception"],
)
def test_none_of_the_jobs_code_runs_while_it_waits(contained, chat, tmp_path, ending, code):
    assert contained(TIMER + ending, STEPSCOPE_ALERT_URL=chat.url) == code
    assert chat.seen("kind") == ["crash"] and not (tmp_path / "went on").exists()


def test_a_container_that_starts_again_overwrites_nothing(contained, tmp_path):
    mirror = f"file://{tmp_path}/mirror"
    for control, ending in (("a", "1 / 0"), ("a", ""), ("b", "os._exit(0)")):
        contained(ending, control, STEPSCOPE_MIRROR=mirror)
    for place, count in ((tmp_path / "a", 1), (mirror, 2)):
        found = json.loads(cli("status", place, "--all", "--json").stdout)["processes"]
        assert sorted(each["health"] for each in found) == ["crashed", *["finished"] * count]


@pytest.mark.long
def test_a_spinning_hang_and_its_end_are_one_message_each(launch, chat):
    setup = "def spin():\n    while not os.path.exists('go'):\n        pass"
    job = launch(setup, STEPSCOPE_ALERT_URL=chat.url).started()
    job.until(lambda: job.status()["step"] > 20)
    job.do("spin()", wait=False)
    wait_for(lambda: chat.messages)
    (job.folder / "go").touch()
    wait_for(lambda: chat.messages[1:])
    job.finish()
    time.sleep(5)
    assert chat.seen("kind") == ["hang", "recovered"]


@pytest.mark.long
def test_a_killed_rank_is_one_message_though_the_first_sender_is_killed(launch, chat):
    chat.answers = [503] * 999
    job = until_ranks(launch(command=forked_ranks(3), STEPSCOPE_ALERT_URL=chat.url), 3)
    monitor = psutil.Process(job.statuses()[0]["monitor"])
    job.process.members[1].kill()
    wait_for(lambda: chat.tried_at[4:])
    for sender in monitor.children():
        sender.kill()
    chat.answers.clear()
    wait_for(lambda: chat.messages)
    time.sleep(5)
    assert chat.seen("kind", "ranks") == [("killed", [1])]


@pytest.mark.long
def test_a_job_that_slows_for_good_is_told_and_its_end_closes_that(launch, chat):
    job = launch("pause = 0.02", STEPSCOPE_ALERT_URL=chat.url).started()
    time.sleep(20)
    assert chat.messages == []
    job.do("pause = 0.2")
    wait_for(lambda: chat.messages)
    job.finish()
    wait_for(lambda: chat.messages[1:])
    assert chat.seen("kind") == ["slowdown", "recovered"]
