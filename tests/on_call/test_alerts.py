"""One message for each incident, from the monitor and from outside."""

import json
import subprocess
import sys
import time

import pytest
from harness import cli, wait_for
from rank_harness import forked_ranks, until_ranks
from stored_roles import status, store

from stepscope.client import jobs
from stepscope.client.alerts.receivers import Webhook
from stepscope.client.alerts.watcher import Watcher
from stepscope.store.status import Kin
from stepscope.store.trouble import Crash


def crashed(control, message="no label", **changes):
    crash = Crash(time.time() - 10, "KeyError", message, [])
    own = {"steps": 9, "state": "exited", "crash": crash, "kin": Kin(command="a")}
    return store(control, status(2, "train", **own | changes))


def look(control, url):
    said = []
    watcher = Watcher([Webhook(url)], said.append)
    for job in jobs.find([control])[0]:
        watcher.look(job, at_trends=True)
    watcher.wait()
    return said


def test_an_incident_is_told_once_and_so_is_the_relaunch_that_ends_it(tmp_path, chat):
    chat.answers = [503]
    for _ in range(2):
        look(crashed(tmp_path), chat.url)
    (message,) = chat.messages
    assert message["kind"] == "crash" and message["summary"] in message["text"]
    again = status(3, "train", steps=5, kin=Kin(command="a"), watched_from=time.time())
    for _ in range(2):
        look(store(tmp_path, again), chat.url)
    assert [each["event"] for each in chat.messages] == ["incident", "recovered"]
    assert not any(b"s3cr3t" in p.read_bytes() for p in tmp_path.rglob("*") if p.is_file())


def test_a_failure_from_long_before_the_watch_is_not_told(tmp_path, chat):
    look(crashed(tmp_path, updated=time.time() - 7200), chat.url)
    assert chat.messages == []


@pytest.mark.parametrize(
    ("path", "text_of"),
    [
        ("", lambda message: message["text"]),
        ("/open-apis/bot/v2/hook/a", lambda message: message["content"]["text"]),
        ("/robot/send?access_token=a", lambda message: message["text"]["content"]),
    ],
)
def test_the_users_text_mentions_nobody(tmp_path, chat, path, text_of):
    look(crashed(tmp_path, '<!channel> @everyone <at user_id="all">'), chat.url + path)
    text = text_of(*chat.messages)
    assert "everyone" in text and "@everyone" not in text
    assert "robot" in path or ("<!channel" not in text and "<at " not in text)


def test_a_sample_says_why_it_was_refused_but_not_where(chat):
    assert cli("alert", "--test", "--url", chat.url).returncode == 0 and len(chat.messages) == 1
    assert cli("alert", "--test", "--url", chat.url.replace("//", "//a:b@")).returncode == 0
    assert chat.authorization == "Basic YTpi"
    chat.answers = [404]
    done = cli("alert", "--test", STEPSCOPE_ALERT_URL=chat.url)
    assert done.returncode == 1 and "status 404" in done.stderr and "s3cr3t" not in done.stderr
    assert cli("alert", "--test", "--url", "file:///etc/hostname").returncode == 2


@pytest.mark.long
def test_from_outside_a_command_gets_the_finding_on_a_silent_node(tmp_path):
    store(tmp_path / "a", status(2, "train", steps=9, updated=time.time() - 40))
    command = [sys.executable, "-m", "stepscope", "alert", tmp_path, "--exec", "cat >> told"]
    with subprocess.Popen(command, cwd=tmp_path) as watcher:
        try:
            wait_for(lambda: (tmp_path / "told").exists())
            time.sleep(5)
        finally:
            watcher.terminate()
    assert json.loads((tmp_path / "told").read_text())["kind"] == "killed"


@pytest.mark.long
def test_a_hang_and_its_end_are_one_message_each(launch, chat):
    job = launch(STEPSCOPE_ALERT_URL=chat.url).started()
    job.do("import time\nwhile not os.path.exists('go'): time.sleep(0.1)", wait=False)
    job.until(lambda: job.status()["health"] == "stalled")
    wait_for(lambda: chat.messages, timeout=15)
    (job.folder / "go").touch()
    wait_for(lambda: chat.messages[1:], timeout=15)
    job.finish()
    time.sleep(5)
    assert [each["kind"] for each in chat.messages] == ["hang", "recovered"]
    assert not any(b"s3cr3t" in p.read_bytes() for p in job.folder.rglob("*") if p.is_file())


@pytest.mark.long
def test_a_killed_rank_is_one_message_after_the_receiver_is_back(launch, chat):
    chat.answers = [503] * 3
    job = until_ranks(launch(command=forked_ranks(3), STEPSCOPE_ALERT_URL=chat.url), 3)
    job.process.members[1].kill()
    wait_for(lambda: chat.messages, timeout=40)
    time.sleep(8)
    assert [(each["kind"], each["ranks"]) for each in chat.messages] == [("killed", [1])]


@pytest.mark.long
def test_a_job_that_slows_for_good_is_told_and_a_healthy_one_is_not(launch, chat):
    job = launch("pause = 0.02", STEPSCOPE_ALERT_URL=chat.url).started()
    time.sleep(20)
    assert chat.messages == []
    job.do("pause = 0.2")
    wait_for(lambda: chat.messages, timeout=60)
    assert [each["kind"] for each in chat.messages] == ["slowdown"]
