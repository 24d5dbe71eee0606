"""What grows until it ends the job."""

import pickle

import pytest
from harness import long, shared_data
from simulated_run import stored_run

from stepscope.analysis import analyse
from stepscope.store.run_log import Gauge

KEEPS_BATCHES = """
import resource
rows = iter(torch.utils.data.DataLoader(torch.ones(10**5, 4), num_workers=1))
seen = []
def between_steps():
    seen.extend(next(rows) for _ in range(2))
"""
LEAKS = {
    "descriptors": (KEEPS_BATCHES, "The newest are mostly /dev/shm/torch_*"),
    "threads": (
        """
        import threading
        def upload(): time.sleep(999)
        between_steps = lambda: threading.Thread(target=upload, daemon=True).start()
        """,
        "which stand in upload (setup.py:3)",
    ),
    "processes": (
        """between_steps = lambda: os.posix_spawnp("true", ["true"], {})""",
        "true, ended but never waited for",
    ),
}


def said(job, kind="resource_leak"):
    found = [f for f in analyse(job.control).findings if f.kind == kind]
    return " ".join(f"{each.summary} {each.evidence}" for each in found)


@pytest.mark.parametrize("name", ["descriptors", long("threads"), long("processes")])
def test_a_leak_is_told_with_its_holder_before_it_ends_the_job(launch, name):
    setup, words = LEAKS[name]
    job = launch(setup).started()
    job.until(lambda: words in said(job))
    if name == "descriptors":
        assert "will be used up in" in said(job)
        job.capture(active=5)
        job.until(lambda: "kept in seen" in said(job))


def test_a_crash_says_what_ran_out_and_who_kept_it(launch):
    job = launch(
        KEEPS_BATCHES + "pause = 0\nresource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))"
    )
    assert job.wait() == 1
    job.statuses()
    finding = analyse(job.control).findings[0]
    assert (
        finding.kind == "crash" and "ran out of file descriptors, kept in seen" in finding.summary
    )
    assert ".clone()" in finding.remedy


@pytest.mark.long
def test_workers_that_copy_a_list_of_their_parents(launch):
    """The rows must outlast five readings, which a busy machine makes a quarter minute apart."""
    job = launch("""
        paths = [f"/data/{n:0200d}" for n in range(1_500_000)]
        class Rows(torch.utils.data.IterableDataset):
            def __iter__(self):
                for start in range(0, len(paths), 250):
                    yield sum(map(len, paths[start : start + 250]))
        rows = iter(torch.utils.data.DataLoader(Rows(), num_workers=1))
        between_steps = lambda: next(rows)
    """).started()
    words = "copy the pages that a fork has shared"
    job.until(lambda: words in said(job, "memory_leak"), timeout=200)


@pytest.mark.parametrize(
    ("free_gib", "is_its_own", "is_told"),
    [(100, True, True), (10_000, True, False), (100, False, False), (5, False, True)],
)
def test_a_disk_counts_once_it_will_soon_be_full(tmp_path, free_gib, is_its_own, is_told):
    def fill(period, *_):
        period.gauges = {"disk": Gauge(period.first_step // 600 << 30, free_gib << 30, "/ckpt")}
        period.counts = {"written_bytes": is_its_own << 30}

    findings = analyse(stored_run(tmp_path, fill)).findings
    assert [f.summary for f in findings] == [
        "The disk of /ckpt fills up, by 1.7 MiB a step"
    ] * is_told


def test_files_that_are_opened_once_are_no_leak(tmp_path):
    def fill(period, *_):
        period.gauges = {"descriptors": Gauge(min(period.first_step // 10, 400), 600)}

    assert analyse(stored_run(tmp_path, fill)).findings == []


@pytest.mark.parametrize("only_the_segments", [False, True])
def test_older_snapshots_have_their_stacks(tmp_path, only_the_segments):
    document = pickle.loads(shared_data("failing/older-snapshot.pickle").read_bytes())
    path = tmp_path / "snapshot.pickle"
    path.write_bytes(pickle.dumps(document["segments"] if only_the_segments else document))
    (snapshot,) = analyse(path).snapshots
    held = {each.where[0].function: each.bytes >> 20 for each in snapshot.peak_by_stack}
    assert held == {"load_weights": 96, "make_cache": 32}
