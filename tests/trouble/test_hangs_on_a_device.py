"""Hangs as NCCL and HCCL behave: a collective returns at once, and its rank waits later on.

The flight records are written here, with the fields that each library's source gives them.
"""

import pytest

from stepscope.analysis import analyse
from stepscope.analysis.evidence import Evidence
from stepscope.analysis.model.incidents import RankState, StalledRanks
from stepscope.analysis.read import torch_dumps
from stepscope.analysis.rules.hang import Hang
from stepscope.monitor.watch.stall import telling_entries
from stepscope.store import samples
from stepscope.store.files import encode_document
from stepscope.store.samples import Frame, ThreadState

LOOP = Frame("train", "train.py", 40, "__main__")
C10D = "/usr/lib/python3/site-packages/torch/distributed/distributed_c10d.py"
AT_ITEM = [LOOP, Frame("log", "train.py", 12, "__main__")], "losses.append(loss.item())"
AT_A_LOCK = [LOOP, Frame("upload", "train.py", 20, "__main__")], "with lock:"
AT_A_LAUNCH = [LOOP, Frame("scale", "train.py", 30, "__main__")], "x = x * 2"


def entry(name, number, *, done, p2p=0, called=None):
    frames = [{"name": called, "filename": C10D, "line": 1}] * bool(called)
    return {
        "process_group": ["0", "default_pg"],
        "profiling_name": name,
        "collective_seq_id": number,
        "p2p_seq_id": p2p,
        "is_p2p": bool(p2p),
        "input_sizes": [[8]],
        "retired": done,
        "state": "completed" if done else "scheduled",
        "frames": frames,
    }


def record(entries, size):
    config = {"0": {"ranks": str(list(range(size)))}}
    return torch_dumps.flight_record({"pg_config": config, "entries": entries})


def hang(places, entries=None, on_a_device=True):
    ranks = {
        rank: RankState(
            frames, entries and record(entries[rank], len(places)), line, on_a_device=on_a_device
        )
        for rank, (frames, line) in enumerate(places)
    }
    evidence = Evidence("run", standstills=[StalledRanks(ranks, len(ranks), 60, 100)])
    (finding,) = Hang().find(evidence, ())
    return finding


@pytest.mark.parametrize(
    "places", [[AT_ITEM, AT_A_LOCK], [AT_A_LAUNCH, AT_A_LOCK, AT_A_LAUNCH, AT_A_LAUNCH]]
)
def test_with_no_record_the_ranks_that_wait_for_their_devices_are_not_blamed(places):
    found = hang(places)
    assert (found.ranks, found.where[0].function) == ([1], "upload")


def test_with_no_record_and_all_waiting_it_says_how_to_get_one():
    found = hang([AT_ITEM] * 3)
    assert found.ranks == [] and "TORCH_HCCL_TRACE_BUFFER_SIZE" in found.remedy


def test_on_a_cpu_the_same_line_is_no_wait():
    assert hang([AT_ITEM, AT_A_LOCK], on_a_device=False).ranks == [0, 1]


@pytest.mark.parametrize("entered", [True, False])
def test_a_rank_whose_device_has_stopped_is_told_so(entered):
    first = entry("nccl:all_reduce", 1, done=True)
    others = [first, entry("nccl:all_reduce", 2, done=False)]
    stopped = [entry("nccl:all_reduce", 1, done=False)] if entered else [first]
    found = hang([AT_ITEM] * 3, [others, stopped, others])
    assert found.ranks == [1] and "device" in found.remedy and "stuck" not in found.summary


def test_a_single_rank_waits_for_its_device():
    assert "waits for its device in log" in hang([AT_ITEM]).summary


def test_a_lock_inside_torch_is_no_wait_for_the_device():
    baton = Frame("FileBaton.wait", "torch/utils/file_baton.py", 50, "torch.utils.file_baton")
    found = hang([AT_ITEM, ([LOOP, baton], "time.sleep(self.wait_seconds)")])
    assert found.ranks == [1] and "is stuck" in found.summary


def test_hccl_names_no_collective_and_its_stacks_may():
    def entries(called):
        return [entry("", 1, done=True, called=called), entry("", 2, done=False, called=called)]

    waiting, unnamed = entries("all_reduce"), entries(None)
    found = hang([AT_ITEM, AT_A_LOCK, AT_ITEM], [waiting, waiting[:1], unnamed])
    assert found.ranks == [1] and "all_reduce number 2" in found.summary
    assert "entered barrier" in hang([AT_ITEM] * 3, [waiting, entries("barrier"), waiting]).summary


@pytest.mark.parametrize("done", [True, False])
def test_the_members_of_a_batch_end_with_it(done):
    names = ("nccl:send 0->1", "nccl:recv 0<-1")
    batch = [entry(name, 0, done=False, p2p=1) for name in names]
    batch.append(entry("nccl:coalesced", 0, done=done, p2p=1))
    later = [entry("nccl:all_reduce", number, done=True) for number in range(1, 300)]
    for entries in (batch, telling_entries(batch + later)):
        unfinished = [operation.name for operation in record(entries, 2).unfinished]
        assert unfinished == ([] if done else ["send", "recv"])


def test_a_batch_of_hccl_is_no_collective():
    """It has no members on record, and carries the number of the last collective."""
    batch = entry("hccl:coalesced", 1, done=False) | {"p2p_seq_id": 1}
    earlier = entry("", 1, done=False, called="all_reduce")
    found = hang([AT_ITEM] * 2, [[earlier | {"retired": True}, batch], [earlier]])
    assert "inconclusive" in found.summary


def test_attach_takes_a_rank_that_spins_in_a_sync_for_one_that_waits(tmp_path):
    count, places = 100, [(AT_ITEM[0], ThreadState.NATIVE), (AT_A_LOCK[0], ThreadState.BLOCKED)]
    for rank, (frames, state) in enumerate(places):
        thread = samples.SampledThread(
            "MainThread", True, [*range(count)], [0] * count, [state] * count
        )
        times = [10**7 * number for number in range(count)]
        job = samples.Process(rank + 1, frames, [[0, 1]], times, [10**4] * count, [], [thread])
        period = samples.SampledSteps(
            False, 0, 10**9, 0, None, samples.CpuUse(1 - rank, 1, 0, 1, None)
        )
        settings = samples.Settings("CUDA", 1, 8, None, 1, {}, [], [])
        stored = samples.Samples(samples.VERSION, job, [], [period], [], [], [], settings, True)
        stored.outside = samples.AttachFacts(2, [], [("train.py", 12)])
        (tmp_path / f"rank{rank}.samples").write_bytes(encode_document(stored))
    (found,) = analyse(tmp_path).findings
    assert (found.kind, found.ranks, found.where[0].function) == ("hang", [1], "upload")
