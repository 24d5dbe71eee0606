"""Hangs of real processes, and torch's own dumps."""

import json
import os
import pickle
import shutil
import subprocess
import textwrap
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
from harness import cli, long, shared_data, write_config
from rank_harness import forked_ranks, until_ranks
from watch_harness import HOLD_THE_GIL

from stepscope.analysis import analyse
from stepscope.analysis.evidence import Evidence
from stepscope.analysis.model.incidents import Operation, RankRecord, RankState, StalledRanks
from stepscope.analysis.ranks import wait_graph
from stepscope.analysis.read import torch_dumps
from stepscope.analysis.rules.hang import Hang
from stepscope.monitor.stacks import requests
from stepscope.monitor.stacks.requests import ThreadStacks
from stepscope.monitor.stacks.samples import StackSample
from stepscope.monitor.stacks.source import Frames
from stepscope.monitor.watch import stall
from stepscope.protocol.messages import ThreadFrames, Threads
from stepscope.store.samples import Frame, ThreadState

AT_STEP_30 = """
pair = dist.new_group([1, 2])
def between_steps():
    if step == 30:
        fault()
def wait_for_a_lock():
    time.sleep(999)
"""
FAULTS = {
    "absent": (
        "def fault(): rank == 1 and wait_for_a_lock()",
        [1],
        "wait_for_a_lock",
        "has not entered",
    ),
    "another group": (
        """
        def fault():
            rank == 2 and wait_for_a_lock()
            rank == 1 and dist.all_reduce(torch.ones(1), group=pair)
        """,
        [2],
        "wait_for_a_lock",
        "of group 1",
    ),
    "another collective": (
        "def fault(): rank == 2 and dist.barrier()",
        [2],
        "fault",
        "entered barrier",
    ),
    "an error behind a barrier": (
        """
        def fault():
            try:
                assert rank != 2, "bad batch"
            except AssertionError:
                dist.barrier()
        """,
        [2],
        "fault",
        "AssertionError: bad batch",
    ),
    "a chain of receives": (
        """
        def fault():
            rank == 0 and wait_for_a_lock()
            dist.recv(torch.ones(1), src=rank - 1)
        """,
        [0],
        "wait_for_a_lock",
        "recv with rank 0",
    ),
    "the GIL": (
        HOLD_THE_GIL + "def fault(): rank == 0 and hold_the_gil(999)",
        [0],
        "hold_the_gil",
        "frozen",
    ),
}


def hang_of(job, where):
    def found():
        settled = all(status["health"] in ("stalled", "killed") for status in job.statuses())
        first = settled and analyse(job.control).findings[:1]
        return first and where in [p.function for p in first[0].where] and first[0]

    return job.until(found, "the hang's place")


QUICK_FAULTS = ("absent", "the GIL")


@pytest.mark.parametrize("name", [n if n in QUICK_FAULTS else long(n) for n in FAULTS])
def test_the_culprit_is_named_while_it_hangs_and_after_it_is_gone(launch, name):
    fault, ranks, function, words = FAULTS[name]
    job = until_ranks(launch(command=forked_ranks(3, setup=AT_STEP_30 + textwrap.dedent(fault))), 3)
    # Each rank saves its collectives a moment after its stack.
    job.until(lambda: (hang := hang_of(job, function)) and words in hang.summary + hang.evidence)
    job.until(lambda: hang_of(job, function).ranks == ranks)
    assert "Stalled: ranks 0-2" in cli("status", job.control).stdout
    if name == "absent":  # Its look at torch takes seconds.
        doctor = cli("doctor", job.control)
        assert doctor.returncode == 1 and "Stalled: ranks 0-2" in doctor.stdout
    for member in job.process.members:
        os.kill(member.pid, 19)
    job.kill()
    after = analyse(job.control).findings[0]
    assert (after.kind, after.ranks, after.where[0].function) == ("hang", ranks, function), after


def test_a_reading_that_a_kill_cuts_short_replaces_no_stack(monkeypatch):
    frames = [Frame("hold_the_gil", "train.py", 3, "__main__")]
    readings = [Threads([ThreadFrames("main", True, frames)]), Threads([])]
    monkeypatch.setattr(
        requests, "read_thread_stacks", lambda *_: ThreadStacks(readings.pop(0), True)
    )
    monkeypatch.setattr(stall, "start_thread", lambda save, _: save())
    monkeypatch.setattr(stall, "save_cann_errors", lambda *_: None)
    process = MagicMock(ticked_at=1.0, step=30, has_ended=False)
    samples, writer, health = MagicMock(last_target=None), MagicMock(), MagicMock(stalled=True)
    samples.frames.text.return_value = ""
    evidence = stall.StallEvidence(process, samples, writer, health)
    for health.quiet_s in (3, 7):
        evidence.poll()
    assert not readings and b"hold_the_gil" in writer.publish_evidence.call_args.args[1]


@pytest.mark.long
def test_a_hang_before_the_first_step_names_the_rank_that_never_came(launch, tmp_path):
    (script := tmp_path / "meets.py").write_text(
        "import os, time, torch.distributed as dist\n"
        "time.sleep(999 * int(os.environ['RANK']))\n"
        "dist.init_process_group('gloo')"
    )
    write_config(tmp_path / "control", {"hang_s": 12})
    job = launch(command=forked_ranks(2, script=script))
    job.until(lambda: [status["health"] for status in job.statuses(starting=True)] == ["starting"])
    job.until(lambda: [status["health"] for status in job.statuses(starting=True)] == ["stalled"])
    hang = analyse(job.control).findings[0]
    assert (hang.kind, hang.ranks) == ("hang", [1]) and "meets.py:3" in hang.evidence


def test_a_stuck_worker_shows_its_stack(launch):
    job = launch("""
        class Rows(torch.utils.data.Dataset):
            def __len__(self):
                return 999
            def __getitem__(self, index):
                return time.sleep(999 * (index == 30)) or 0
        batches = iter(torch.utils.data.DataLoader(Rows(), num_workers=2))
        between_steps = lambda: next(batches)
    """).started()
    assert "DataLoader worker" in hang_of(job, "Rows.__getitem__").summary


@pytest.mark.long
def test_a_known_pause_and_a_running_model_are_no_stall(launch):
    job = launch("""
        def save():
            time.sleep(5)
        def evaluate(until):
            while time.time() < until:
                model(torch.ones(4, 8))
    """).started()
    job.until(lambda: job.status()["step"] > 20)

    def healths(code):
        seen = set()
        job.do(code, wait=False)
        job.until(lambda: seen.add(job.status()["health"]) or (job.folder / "done").exists())
        job.until(lambda: job.status()["health"] == "training")
        return seen

    assert "stalled" in healths("save()")
    assert healths("save()") | healths("evaluate(time.time() + 6)") == {"training", "busy"}
    job.finish()
    assert job.status()["health"] == "finished"
    assert "hang" not in [finding.kind for finding in analyse(job.control).findings]


@pytest.mark.parametrize("name", ["gpu_error_2nd", "lock_gil_1st"])
@pytest.mark.parametrize("lost", [None, "_dump_9"])
def test_real_dumps_name_the_injected_ranks(tmp_path, name, lost):
    skipped = shutil.ignore_patterns("*.log", *filter(None, [lost]))
    folder = shutil.copytree(
        shared_data(f"flight-recorder/{name}"), tmp_path / "dumps", ignore=skipped
    )
    (hang,) = json.loads(cli("report", folder, "--json").stdout)["findings"]
    assert (hang["kind"], hang["ranks"]) == ("hang", [9, 14])


def dump(entries, groups):
    config = {name: {"ranks": str(list(ranks))} for name, ranks in groups.items()}
    keys = ("process_group", "collective_seq_id", "profiling_name", "input_sizes", "retired")
    return {"pg_config": config, "entries": [dict(zip(keys, e, strict=True)) for e in entries]}


def test_other_sizes_and_a_cycle_of_groups_are_told():
    def culprits(dumps):
        records = dict(enumerate(map(torch_dumps.flight_record, dumps)))
        return {r: c.fault for r, c in wait_graph.follow(records, records).culprits.items()}

    groups = {"0": range(4), "1": range(4)}
    sizes = [dump([(["0", ""], 5, "nccl:all_reduce", [[n]], False)], groups) for n in (8, 8, 9, 8)]
    assert culprits(sizes) == {2: "differs"}
    orders = [dump([([name, ""], 1, "nccl:all_reduce", [[8]], False)], groups) for name in "0100"]
    assert culprits(orders) == {1: "cycle"}


def test_beside_a_rank_that_entered_another_call_the_others_wait_in_their_own():
    names = ("gloo:barrier", "gloo:all_reduce", "gloo:all_reduce")
    dumps = [dump([(["0", ""], 5, name, [[8]], False)], {"0": range(3)}) for name in names]
    waits = wait_graph.follow(dict(enumerate(map(torch_dumps.flight_record, dumps))), range(3))
    assert [each.name for each in waits.waiting.values()] == ["all_reduce"] * 2


def test_a_small_pickle_cannot_ask_for_gigabytes(tmp_path):
    (tmp_path / "trace_0").write_bytes(b"\x80\x04]r" + (1 << 26).to_bytes(4, "little") + b".")
    assert "needs more memory" in cli("report", tmp_path).stderr


def test_a_pickle_runs_no_code(tmp_path):
    class Makes:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    (tmp_path / "trace_0").write_bytes(pickle.dumps({"entries": Makes()}))
    done = cli("report", tmp_path)
    assert (
        done.returncode == 1 and "never loaded" in done.stderr and not (tmp_path / "made").exists()
    )


@pytest.mark.long
def test_ranks_that_wait_for_an_evaluation_on_one_do_not_hang(launch):
    setup = """
        def evaluate():
            while True:
                model.module(torch.ones(4096, 8))
        def between_steps():
            if step == 30:
                evaluate() if rank == 0 else dist.barrier()
    """
    job = launch(command=forked_ranks(2, setup=setup))
    job.until(lambda: [s for s in job.statuses() if (s["since_last_step_s"] or 0) > 8])
    assert [status["health"] for status in job.statuses()] == ["busy", "waiting"]
    job.kill()
    assert "hang" not in [finding.kind for finding in analyse(job.control).findings]


def test_ranks_that_disagree_say_where_they_parted_and_in_which_module():
    def stack(line, *calls):
        collective = "all_reduce", "/site-packages/torch/distributed/distributed_c10d.py", 9, ""
        return [Frame("train", "train.py", line, "__main__"), *calls, Frame(*collective)]

    norm = Frame("SyncBatchNorm.forward", "/site-packages/torch/nn/modules/batchnorm.py", 7, "")
    ranks = {}
    for rank, (name, frames) in enumerate([("all_gather", stack(20, norm)), ("reduce", stack(12))]):
        call = Operation("0", "", 5, name, None, "", frames)
        record = RankRecord(unfinished=[call], entered={"0": 5})
        # The hosts have run ahead of their devices, to one line.
        ranks[rank] = RankState(stack(30)[:1], record, on_a_device=True)
    (hang,) = Hang().find(Evidence("run", standstills=[StalledRanks(ranks, 2, 9, 4)]), None)
    assert "rank 0 is at line 20, in SyncBatchNorm.forward, and rank 1 at line 12" in hang.evidence


@pytest.mark.parametrize("is_stalled", [False, True])
def test_one_sample_of_a_thread_that_a_signal_woke_does_not_end_a_stall(is_stalled):
    stack = (Frame("_engine_run_backward", "/lib/torch/autograd/graph.py", 9, "torch.autograd"),)
    woken = StackSample(100_000, 30, ThreadState.NATIVE, stack)
    frames = Frames(Path("/"), Path("/"))
    samples = SimpleNamespace(count=0, last_stack=stack, lately=[woken], frames=frames)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as asleep:
        ids = {"pid": asleep.pid, "thread": asleep.pid}
        facts = SimpleNamespace(device="CPU")
        process = SimpleNamespace(**ids, ticked_at=1.0, first_step=None, facts=facts)
        progress = stall.Progress(process, samples)
        samples.count += 1
        assert bool(progress.look(is_stalled=is_stalled).sign) != is_stalled
