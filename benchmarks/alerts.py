"""Whether alerts are false or lost: `alerts.py [healthy] [incidents] [workers]`.

healthy: jobs that pause, relaunched for ten minutes each, all at once, beside a restless neighbour.
incidents: ten faults for each of three bad receivers, with senders that are killed.
workers: what a job of short-lived workers leaves, and how long `status` then takes.
"""

import random
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
from alerting_jobs import FAULTS, HEALTHY
from common import CLEAN, HERE, cost, print_machine, print_table

sys.path.append(str(HERE.parent / "tests/support"))
from receiver import Receiver

SOAK_S, BAD_FOR_S, ARRIVES_WITHIN_S, WORKERS_S = 600, 20, 120, 300
NEIGHBOUR = """
import random, time
while True:
    until = time.time() + random.uniform(1, 10)
    while time.time() < until:
        pass
    time.sleep(random.uniform(1, 10))
"""
STARTS_WORKERS = """
import multiprocessing, time, torch
optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)], 0.1)
for step in range(10**6):
    if step % 10 == 0:
        multiprocessing.Process(target=time.sleep, args=[65], daemon=True).start()
    optimizer.step()
    time.sleep(0.1)
"""
READ = "import glob, json, sys; [json.load(open(p)) for p in glob.glob(sys.argv[1])]"


def launch(name, folder, url):
    ranks = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command = [sys.executable, *ranks * (name == "two ranks"), HERE / "alerting_jobs.py", name]
    ours = {"PROF_CONFIG_PATH": f"{folder}/control", "STEPSCOPE_ALERT_URL": url}
    environ = CLEAN | ours | {"no_proxy": "127.0.0.1", "IPYTHONDIR": f"{folder}/ipython"}
    with open(f"{folder}/output", "ab") as output:
        return subprocess.Popen(command, cwd=folder, env=environ, stdout=output, stderr=output)


def soak(name, root):
    (folder := Path(root, name)).mkdir()
    time.sleep(4 * list(HEALTHY).index(name))
    with Receiver() as chat:
        began, launches = time.monotonic(), 0
        while (seconds := time.monotonic() - began) < SOAK_S:
            assert launch(name, folder, chat.url).wait() == 0, (folder / "output").read_text()
            launches += 1
        time.sleep(10)
    for message in chat.messages:
        print(f"{name}: {message['text']}", file=sys.stderr)
    return name, launches, seconds, Counter(chat.seen("kind"))


def healthy():
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as root,
        ThreadPoolExecutor(len(HEALTHY)) as pool,
    ):
        neighbour = subprocess.Popen([sys.executable, "-c", NEIGHBOUR])
        try:
            found = list(pool.map(soak, HEALTHY, [root] * len(HEALTHY)))
        finally:
            neighbour.kill()
    found.append(("All", *(sum(row[n] for row in found) for n in (1, 2)), Counter()))
    found[-1][3].update(kind for row in found[:-1] for kind in row[3].elements())
    rows = ((name, n, f"{s / 60:.0f}", dict(kinds) or "none") for name, n, s, kinds in found)
    print_table(("Job", "Launches", "Minutes", "Alerts"), rows)


def senders_of(folder):
    for process in psutil.process_iter(["cmdline"]):
        words = process.info["cmdline"] or []
        if "stepscope.fleet.alert_once" in words and any(f"{folder}/control" in w for w in words):
            yield process


def incident(fault, trouble, kills):
    """The receiver is in trouble from the fault until well after the first try."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        with socket.create_server(("127.0.0.1", 0)) as reserved:
            port = reserved.getsockname()[1]
        chat, killed = None if trouble == "down" else Receiver(port), 0
        job, mark = launch(fault, folder, f"http://127.0.0.1:{port}/s3cr3t"), Path(folder, "began")
        if trouble == "slow":
            chat.delay_s = BAD_FOR_S
        elif trouble == "limiting":
            chat.answers = [(429, {"Retry-After": str(BAD_FOR_S // 2)}), b'{"errcode": 45009}'] * 2
        while not (entries := list(Path(folder).glob("control/alerts/*-stopped-1.json"))):
            if mark.exists() and time.time() - mark.stat().st_mtime > ARRIVES_WITHIN_S:
                break
            time.sleep(0.1)
        noticed_s = time.time() - float(mark.read_text())
        for _ in range(2):
            time.sleep(random.uniform(2, BAD_FOR_S / 2))
            for sender in senders_of(folder) if kills else ():
                with suppress(psutil.NoSuchProcess):
                    killed += sender.kill() is None
        chat, deadline = chat or Receiver(port), time.monotonic() + ARRIVES_WITHIN_S
        while entries and time.monotonic() < deadline:
            if entries[0].with_suffix(".delivered").exists():
                break
            time.sleep(0.2)
        copies = chat.seen("event", "kind").count(("incident", FAULTS[fault][1]))
        chat.delay_s = 0
        job.kill()
        time.sleep(5)
        chat.__exit__()
    return fault, trouble, killed, copies, noticed_s


def incidents():
    """To kill a sender while a slow receiver has its message must give a second copy."""
    cases = [
        (fault, trouble, (number % 2 == 0) if trouble != "slow" else number % 5 == 0)
        for trouble in ("down", "slow", "limiting")
        for number, fault in enumerate(FAULTS)
    ]
    with ThreadPoolExecutor(5) as pool:
        found = list(pool.map(incident, *zip(*cases, strict=True)))
    rows = []
    for trouble, was_killed in dict.fromkeys((row[1], row[2] > 0) for row in found):
        copies = [row[3] for row in found if (row[1], row[2] > 0) == (trouble, was_killed)]
        counts = len(copies), sum(map(bool, copies)), sum(each > 1 for each in copies)
        rows.append((trouble, "yes" if was_killed else "no", *counts))
    print_table(("Receiver", "Sender killed", "Incidents", "Arrived", "More than once"), rows)
    delays = {fault: [row[4] for row in found if row[0] == fault] for fault in FAULTS}
    rows = ((f, f"{statistics.median(s):.1f}", f"{max(s):.1f}") for f, s in delays.items())
    print_table(("From the fault to the first try", "Median s", "Longest s"), rows)


def workers():
    rows = []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        Path(folder, "main.py").write_text(STARTS_WORKERS)
        environ = CLEAN | {"PROF_CONFIG_PATH": f"{folder}/control"}
        job = psutil.Popen([sys.executable, "main.py"], cwd=folder, env=environ)
        for part in (1, 2, 3):
            time.sleep(WORKERS_S / 3)
            files = sum(path.is_file() for path in Path(folder, "control").rglob("*"))
            peer = cost("-c", READ, f"{folder}/control/status/*.json")[0]
            ours = cost("-m", "stepscope", "status", f"{folder}/control")[0]
            rows.append((part * WORKERS_S // 3, files, f"{ours:.2f}", f"{ours / peer:.0f}"))
        for each in [*job.children(), job]:
            each.kill()
    print_table(("Workers so far", "Files", "status, s", "Of only reading the statuses"), rows)


if __name__ == "__main__":
    print_machine()
    for part in sys.argv[1:] or ("healthy", "incidents", "workers"):
        globals()[part]()
