"""What a blocked thread of a real job waits for."""

import re
import textwrap

import pytest
from harness import long

from stepscope.analysis import analyse

HANGS = {
    "a file": (
        """
        os.mkfifo("shard")
        def stuck(): open("shard")
        """,
        r"waiting for the file /.*/shard \(\w+ at /",
    ),
    "a peer": (
        """
        import socket
        server = socket.create_server(("127.0.0.1", 0))
        def stuck(): socket.create_connection(server.getsockname(), timeout=999).recv(1)
        """,
        r"waiting for the peer at 127\.0\.0\.1 port \d+",
    ),
    "a lock": (
        """
        import threading
        index_lock = threading.Lock()
        def refresh():
            with index_lock:
                time.sleep(999)
        threading.Thread(target=refresh, daemon=True).start()
        def stuck():
            with index_lock:
                pass
        """,
        r"the lock index_lock, held by another thread, in refresh \(job\.py:6\)",
    ),
    "a file's lock": (
        """
        import fcntl
        fcntl.flock(first := open("cache", "w"), fcntl.LOCK_EX)
        def stuck(): fcntl.flock(open("cache"), fcntl.LOCK_EX)
        """,
        r"a lock on the file /.*/cache, held by process \d+",
    ),
    "a full pipe": (
        """
        import subprocess
        reader = subprocess.Popen(["sleep", "99"], stdin=subprocess.PIPE)
        def stuck(): reader.stdin.write(bytes(1 << 20))
        """,
        r"a full pipe that its child process \d+ \(sleep\) should read",
    ),
    "a child that is not read": (
        """
        import subprocess
        def stuck(): subprocess.Popen(["yes"], stdout=subprocess.PIPE).wait()
        """,
        r"stdout of its child process \d+ \(yes\), a full pipe that this process should read",
    ),
    "a reader that is not read": (
        """
        import subprocess
        copier = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        def stuck(): copier.stdin.write(bytes(1 << 20))
        """,
        r"stdout of its child process \d+ \(cat\), a full pipe that this process should read",
    ),
    "a thread that has died": (
        """
        import queue
        def stuck(): queue.Queue().get()
        """,
        r"inside Condition.wait, and no other thread of yours is left",
    ),
    "an inherited lock": (
        """
        import threading
        store = threading.Lock()
        class Rows(torch.utils.data.IterableDataset):
            def __iter__(self):
                with store:
                    yield 1
        def stuck():
            store.acquire()
            rows = iter(torch.utils.data.DataLoader(Rows(), num_workers=1))
            store.release()
            next(rows)
        """,
        r"the lock store that it inherited, locked, through a fork",
    ),
}


def launch_from_a_file(launch, tmp_path, code, then):
    """A lock is known by its source, so that must be in a file."""
    (tmp_path / "job.py").write_text(textwrap.dedent(code))
    return launch(f"exec(compile(open('job.py').read(), 'job.py', 'exec'))\n{then}").started()


def first_finding(job, kind):
    return next((f for f in analyse(job.control).findings if f.kind == kind), None)


@pytest.mark.parametrize(
    "name",
    [*list(HANGS)[:2], *map(long, list(HANGS)[2:])],
)
def test_a_hang_says_what_it_waits_for(launch, tmp_path, name):
    code, pattern = HANGS[name]
    job = launch_from_a_file(
        launch, tmp_path, code, "between_steps = lambda: step == 20 and stuck()"
    )
    finding = job.until(lambda: first_finding(job, "hang"))
    assert re.search(pattern, finding.summary), finding
    assert ("spawn" in finding.remedy) == (name == "an inherited lock")


def test_slow_storage_is_not_slow_code(launch, tmp_path):
    code = """
        import threading
        os.mkfifo("shard")
        def serve():
            while True:
                time.sleep(0.2)
                open("shard", "w").close()
        threading.Thread(target=serve, daemon=True).start()
        def read_shard():
            open("shard").read()
    """
    job = launch_from_a_file(launch, tmp_path, code, "between_steps = read_shard")
    finding = job.until(lambda: first_finding(job, "user_code"))
    assert "read_shard" in finding.summary and "it waits for storage" in finding.summary
    assert f"the file {tmp_path}/shard" in finding.evidence


def test_a_file_that_each_step_loads_anew_is_named(launch, tmp_path):
    code = """
        import json
        open("vocabulary.jsonl", "w").write("[1, 2, 3]\\n" * 20_000)
        def encode():
            with open("vocabulary.jsonl") as file:
                return [json.loads(line) for line in file]
        def between_steps():
            encode()
            for _ in range(300):
                model(torch.ones(1, model[0].in_features))
    """
    job = launch_from_a_file(launch, tmp_path, code, "")

    def named():
        return [f for f in analyse(job.control).findings if "vocabulary.jsonl" in f.summary]

    found = job.until(named)
    assert {each.where[0].function for each in found} == {"encode"}
    assert "Load it once" in found[0].remedy
