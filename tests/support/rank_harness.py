"""Jobs of several ranks."""

import json
import socket
import textwrap
from pathlib import Path

from harness import TESTS, Ranks, steps_in

from stepscope.store.outcome import FINAL_KINDS
from stepscope.store.status import GONE


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(ranks, *options, setup="", port=None, script=TESTS / "jobs/ddp.py"):
    address = ["--master-addr=127.0.0.1", f"--master-port={port or free_port()}"]
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *address, *options]
    return [*launcher, script, textwrap.dedent(setup)]


def forked_ranks(count, *, setup="", script=TESTS / "jobs/ddp.py"):
    """What `torchrun` would start, with its variables, but forked from the warm parent."""
    shared = {"WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count, "GROUP_RANK": 0, "OMP_NUM_THREADS": 1}
    shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    environs = [shared | {"RANK": rank, "LOCAL_RANK": rank} for rank in range(count)]
    as_text = [{name: str(value) for name, value in each.items()} for each in environs]
    return Ranks([script, textwrap.dedent(setup)], as_text)


def living(job):
    return [status for status in job.statuses() if status["state"] not in GONE]


def until_ranks(job, count):
    job.until(lambda: len(living(job)) == count, f"{count} ranks", timeout=200)
    return job


def outcomes(job, request, count, kinds=FINAL_KINDS):
    """Waits for `count` ranks to have such an outcome; returns them in rank order."""

    def find():
        mine = ([o for o in s["outcomes"] if o["request"] == request] for s in job.statuses())
        found = [[o for o in each if o["kind"] in kinds] for each in mine]
        last = [each[-1] for each in found if each]
        return len(last) == count and last

    return job.until(find, f"{count} outcomes")


def aligned(found, steps):
    """The capture's folder, once its traces are known to hold the same steps."""
    traces = [Path(outcome["trace"]) for outcome in found]
    assert len({trace.parent.name for trace in traces}) == 1, found
    recorded = {tuple(steps_in(trace)) for trace in traces}
    assert len(recorded) == 1 and len(recorded.pop()) == steps, found
    return traces[0].parent


def roll_call(job, folder, until=lambda roll: roll["complete"]):
    def read():
        path = folder / "capture.manifest"
        return path.exists() and until(roll := json.loads(path.read_text())) and roll

    return job.until(read, "the roll call")


def stop(*jobs):
    (jobs[0].folder / "stop").touch()
    for job in jobs:
        assert job.wait() == 0, job.output
