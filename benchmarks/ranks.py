"""Many ranks: `ranks.py align SECONDS_A_STEP [WINDOWS]`, or `ranks.py load`.

align asks 4 gloo ranks under torchrun for windows at random moments. load counts what simulated
ranks, 8 to a node and each with the agent's real parts, do to the control folder and the store.
"""

import os
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy
from common import HERE, ask, print_machine, print_table

sys.path.insert(0, str(HERE.parent / "tests/support"))
from harness import Job
from rank_harness import aligned, outcomes, stop, torchrun, until_ranks


def align(folder, step_s, windows="50"):
    generator, delays, misaligned = random.Random(0), [], 0
    job = Job(folder / "job", torchrun(4, setup=f"pause = {step_s}"), {})
    try:
        until_ranks(job, 4)
        for _ in range(int(windows)):
            time.sleep(generator.uniform(0, 1))
            asked, request = time.time(), job.ask(active=2)
            found = outcomes(job, request, 4)
            delays.append(outcomes(job, request, 4, ["opened"])[0]["time"] - asked)
            try:
                aligned(found, 2)
            except AssertionError:
                misaligned += 1
        stop(job)
    finally:
        job.kill()
    print(f"{len(delays) - misaligned} of {len(delays)} windows aligned at {step_s} s a step")
    print(f"opened after {statistics.median(delays):.2f} s (median), {max(delays):.2f} at most")
    return misaligned


class CountingStore:
    def __init__(self, store, counts):
        self._store, self._counts = store, counts

    def __getattr__(self, name):
        self._counts["store"] += 1
        return getattr(self._store, name)


def simulate(folder, ranks, per_node, counts):
    """Yields the operations on shared things in 10 idle seconds, and for one request."""
    from torch.distributed import TCPStore

    from stepscope.agent import config_file, status_reporter
    from stepscope.agent.dispatcher import Dispatcher
    from stepscope.capture.runner import Runner
    from stepscope.cluster import coordinator, kv_stores
    from stepscope.runtime.context import Context
    from stepscope.runtime.event_log import EventLog
    from stepscope.runtime.identity import Identity
    from stepscope.runtime.writer import ControlWriter
    from stepscope.store.control import ControlFolder
    from stepscope.watch import stack_dumps
    from stepscope.watch.watcher import Watcher

    folder.mkdir()
    store = CountingStore(TCPStore("127.0.0.1", 0, is_master=True), counts)
    shared, agents, clock = kv_stores.DistributedStore(lambda: store), [], [0.0]
    with (
        mock.patch.object(coordinator, "shared_store", lambda *_: (shared, True)),
        # As on a network file system.
        mock.patch.object(config_file.ConfigFile, "_is_untouched", lambda _: False),
        mock.patch.object(status_reporter, "monotonic", lambda: clock[0]),
        mock.patch.object(stack_dumps, "perf_counter", lambda: clock[0]),
    ):
        for rank in range(ranks):
            who = Identity(f"node{rank // per_node}", rank + 1, "job", rank, ranks, per_node)
            context = Context(who, EventLog(), ControlFolder(folder), folder.parent, "")
            runner, writer = Runner(context), ControlWriter(context)
            member = coordinator.Coordinator(context, writer.publish_node)
            context.run = member.node.run
            watcher = Watcher(context)
            watcher.configure = lambda config: None  # Its thread touches nothing shared.
            stacks = stack_dumps.StackDumps(context, watcher, writer)
            dispatcher = Dispatcher(context, runner, member, watcher, stacks, daemon=False)
            agents.append(
                (
                    dispatcher,
                    status_reporter.StatusReporter(context, runner, watcher, writer, member),
                    runner,
                    watcher,
                )
            )

        def run(seconds):
            counts.clear()
            for _ in range(seconds * 4):
                clock[0] += 0.25
                for dispatcher, status, _, watcher in agents:
                    watcher.steps.add(numpy.ones((1, 10), int))
                    dispatcher.poll()
                    status.report(None, None)
            return Counter(counts)

        run(3)
        yield run(10)
        ask(folder, start_step=10**6)
        yield run(10)
        assert all(runner.phase == "waiting" for _, _, runner, _ in agents)


def load(folder):
    counts, rows = Counter(), []
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)

    def count(event, arguments):
        on_files = event in ("open", "os.rename", "os.link", "os.mkdir", "os.scandir", "os.remove")
        if on_files and str(arguments[0]).startswith(str(folder / "control")):
            counts["folder"] += 1

    sys.addaudithook(count)
    for ranks, per_node in ((125, 1), (1000, 8), (1000, 40)):
        control = folder / f"control-{ranks}-{per_node}"
        idle, asked = simulate(control, ranks, per_node, counts)
        began = time.perf_counter()
        shown = subprocess.check_output([sys.executable, "-m", "stepscope", "status", control])
        took = f"{time.perf_counter() - began:.2f} s, {len(shown.splitlines())} lines"
        per_second = (f"{idle[key] / 10:.0f}" for key in ("folder", "store"))
        rows.append(
            (
                ranks,
                ranks // per_node,
                *per_second,
                *(asked[k] - idle[k] for k in ("folder", "store")),
                took,
            )
        )
    header = ["Ranks", "Nodes", "Folder operations a second", "Store calls a second"]
    print_table([*header, "Folder, a request", "Store, a request", "`status`"], rows)


if __name__ == "__main__":
    print_machine()
    with tempfile.TemporaryDirectory() as name:
        os.environ["STEPSCOPE_LOCAL_DIR"] = name
        sys.exit({"align": align, "load": load}[sys.argv[1]](Path(name), *sys.argv[2:]))
