"""Incidents are opened once, delivered, counted and closed."""

import json
import subprocess
import sys
import time
from email.utils import formatdate

import pytest
from harness import cli, wait_for
from stored_roles import status, store

from stepscope.fleet import incidents, jobs, outbox, receivers
from stepscope.fleet.receivers import DeliveryError, Webhook, for_address
from stepscope.store.status import Lineage
from stepscope.store.trouble import Crash


def launched(pid, began_s, ended_s=0, **changes):
    """Of one command, that many seconds ago."""
    now = time.time()
    times = {"watched_from": now - began_s, "updated": now - ended_s, "last_step_at": now - ended_s}
    return status(pid, "train", **{"steps": 9, "kin": Lineage(command="a")} | times | changes)


def crashed(control, message="no label", pid=2, ago_s=50, kind="KeyError", **changes):
    crash = Crash(time.time() - ago_s, kind, message, [])
    return store(control, launched(pid, ago_s + 5, ago_s, state="exited", crash=crash, **changes))


def look(control, url, receiver=Webhook, patience_s=60):
    said = []
    looking = incidents.IncidentWatcher([receiver(url)], said.append, patience_s)
    for job in (found := jobs.find([control], since=0)[0]):
        looking.look(job, at_trends=True)
    (box,) = looking.outboxes.values()
    wait_for(
        lambda: (
            looking.deliver(found[0].control)
            or not (box.is_busy or looking.has_undelivered(found[0].control))
        )
    )
    return said


def test_an_incident_is_told_once_and_so_is_the_relaunch_that_gets_further(tmp_path, chat):
    chat.answers = [503]
    for _ in range(2):
        look(crashed(tmp_path), chat.url)
    (message,) = chat.messages
    assert message["kind"] == "crash" and message["summary"] in message["text"]
    look(store(tmp_path, launched(3, 4)), chat.url)
    assert chat.seen("event") == ["incident"]
    for _ in range(2):
        look(store(tmp_path, launched(3, 40)), chat.url)
    assert chat.seen("event") == ["incident", "recovered"]
    assert not any(b"s3cr3t" in p.read_bytes() for p in tmp_path.rglob("*") if p.is_file())


class Offline(Webhook):
    def send(self, message, on_its_way):
        raise DeliveryError("the receiver cannot be reached")


def test_what_one_sender_could_not_deliver_the_next_does(tmp_path, chat):
    assert "cannot be reached" in look(crashed(tmp_path), chat.url, Offline, patience_s=0.1)[0]
    chat.answers = [403]
    assert "status 403" in look(tmp_path, chat.url)[0]
    look(tmp_path, chat.url), look(tmp_path, chat.url)
    assert chat.seen("kind") == ["crash"]
    assert sorted(path.suffix for path in tmp_path.glob("alerts/*")) == [".delivered", ".json"]


def test_the_claim_of_a_sender_that_was_killed_expires(tmp_path, chat, monkeypatch):
    look(crashed(tmp_path), chat.url, Offline, patience_s=0.1)
    (claim,) = tmp_path.glob("alerts/*.claim*")
    claim.write_text(json.dumps({"version": 1, "time": time.time() + 999}))
    look(tmp_path, chat.url, patience_s=0.6)
    assert chat.messages == []
    monkeypatch.setattr(outbox, "_EXPIRES_AFTER_S", 0.5)
    look(tmp_path, chat.url)
    assert chat.seen("kind") == ["crash"]


def test_a_slow_receiver_gets_one_copy(tmp_path, chat, monkeypatch):
    monkeypatch.setattr(receivers, "_CONNECTS_WITHIN_S", 0.5)
    chat.delay_s = 1.5
    look(crashed(tmp_path), chat.url)
    assert len(chat.tried_at) == 1


@pytest.mark.parametrize("as_a_date", [False, True])
def test_retry_after_is_honoured(tmp_path, chat, as_a_date):
    until = int(time.time()) + 3
    chat.answers = [(429, {"Retry-After": formatdate(until, usegmt=True) if as_a_date else "2"})]
    look(crashed(tmp_path), chat.url)
    first, second = chat.tried_at
    assert second >= (until if as_a_date else first + 2)


@pytest.mark.parametrize(
    "body",
    [
        b'{"errcode": 45009, "errmsg": "api freq out of limit"}',
        b'{"ok": false, "error": "channel_not_found"}',
        b"Microsoft Teams endpoint returned HTTP error 429 with ContextId 1",
    ],
)
def test_an_error_in_the_body_is_a_failure(chat, body):
    chat.answers = [body, b'{"errcode": 0, "code": 200, "error": null}']
    with pytest.raises(DeliveryError, match="refused"):
        Webhook(chat.url).send({"text": "a", "event": "test"})
    Webhook(chat.url).send({"text": "a", "event": "test"})


def test_a_crash_loop_gives_one_message_and_then_a_count(tmp_path, chat, monkeypatch):
    for pid in range(2, 7):
        look(crashed(tmp_path, f"batch {pid}", pid, 70 - 10 * pid), chat.url)
    assert chat.seen("event") == ["incident"]
    monkeypatch.setattr(incidents, "_COUNT_AFTER_S", (0, 0))
    look(tmp_path, chat.url), look(tmp_path, chat.url)
    look(crashed(tmp_path, "", 7, 0, "OSError"), chat.url)
    assert chat.seen("event", "count") == [("incident", 1), ("repeated", 5), ("incident", 1)]


def hung(pid, ago_s=0, **changes):
    still = {"health": "stalled", "stalled_after_s": 3, "last_step_at": time.time() - ago_s - 11}
    return launched(pid, ago_s + 12, ago_s, **still | changes)


def test_every_hang_is_told_and_so_is_its_end(tmp_path, chat):
    look(store(tmp_path, hung(2, 20)), chat.url)
    look(store(tmp_path, hung(2, 20, state="dead")), chat.url)
    look(store(tmp_path, hung(3)), chat.url)
    look(store(tmp_path, launched(3, 12, state="exited")), chat.url)
    assert chat.seen("kind") == ["hang", "ended", "hang", "recovered"]


def test_an_incident_is_closed_after_its_run_got_another_name(tmp_path, chat):
    starting = hung(2, steps=0, last_step_at=None, only_a_model=False)
    look(store(tmp_path, starting), chat.url)
    look(store(tmp_path, launched(2, 12, run="20260101-000009-abcdef")), chat.url)
    assert chat.seen("kind") == ["hang", "recovered"]


def test_what_an_earlier_release_has_told_is_not_told_again(tmp_path, chat):
    (tmp_path / "alerts").mkdir()
    name = f"alerts/{hung(2).run}-{Webhook(chat.url).id}-stopped-1.json"
    (tmp_path / name).write_text(json.dumps({"version": 1, "time": 1.0, "summary": "It hung"}))
    look(store(tmp_path, hung(2)), chat.url)
    look(store(tmp_path, launched(2, 12)), chat.url)
    assert chat.seen("event") == ["recovered"] and "It hung" in chat.messages[0]["text"]


def test_a_failure_from_long_before_the_watch_is_not_told(tmp_path, chat):
    look(crashed(tmp_path, ago_s=7200), chat.url)
    assert chat.messages == []


@pytest.mark.parametrize(
    ("path", "text_of"),
    [
        ("", lambda message: message["text"]),
        ("/open-apis/bot/v2/hook/a", lambda message: message["content"]["text"]),
        ("/robot/send?access_token=a", lambda message: message["text"]["content"]),
        ("/cgi-bin/webhook/send?key=a", lambda message: message["text"]["content"]),
        ("/api/webhooks/1/a", lambda message: message["content"].replace("\\<", "")),
    ],
)
def test_the_users_text_mentions_nobody(tmp_path, chat, path, text_of):
    look(crashed(tmp_path, '<!channel> @everyone <at user_id="all">'), chat.url + path)
    text = text_of(*chat.messages)
    assert "everyone" in text and "@everyone" not in text
    assert "robot" in path or ("<!channel" not in text and "<at " not in text)


def test_each_chat_gets_its_own_shape_within_its_limit():
    message = {"text": "\n".join(["数据_" * 300] * 3 + ["For the whole report"]), "ranks": [0]}
    wecom = for_address(message, "https://a/cgi-bin/webhook/send?key=a")["text"]["content"]
    assert 1800 < len(wecom.encode()) <= 2048 and wecom.endswith("the whole report")
    discord = for_address(message, "https://a/api/webhooks/1/a?wait=true")
    assert 1800 < len(discord["content"]) <= 2000 and discord["allowed_mentions"] == {"parse": []}
    for path in ("workflows/1/triggers/manual/paths/invoke?sig=a", "webhookb2/a/IncomingWebhook"):
        (card,) = for_address(message, f"https://a/{path}")["attachments"]
        lines = [block["inlines"][0]["text"] for block in card["content"]["body"]]
        assert "\n".join(lines) == message["text"]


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
