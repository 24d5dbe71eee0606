"""What the samples hold, in real jobs and their workers."""

import json
import threading
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import pytest
from harness import SLOWDOWN, cli, long, python, warm_python

from stepscope.analysis import analyse
from stepscope.analysis.model.profile import WindowProfile, threads_of
from stepscope.job.sampling import sampler
from stepscope.procfs import cpu_use
from stepscope.protocol.notes import request_folder
from stepscope.store import samples
from stepscope.store.samples import ThreadState

LOADER_JOB = """
import sys, time, torch

class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        time.sleep(0.03)
        return torch.ones(4)

if __name__ == "__main__":
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    for rows in torch.utils.data.DataLoader(Rows(), num_workers=1, multiprocessing_context=%r):
        model(rows).sum().backward()
        optimizer.step()
"""


def stored(trace):
    return samples.read(trace.parent / "rank0.samples")


def states_in(thread, function):
    return Counter(s.state for s in thread if any(f.function == function for f in s.stack))


@pytest.mark.parametrize("detail", ["full", "light"])
def test_a_short_function_between_operators_is_sampled(launch, detail):
    """A plain sampler never finds it. benchmarks/sampling.py measures how exact its share is."""
    job = launch(f"""
        pause, square = 0, torch.ones(2 * [{400 // SLOWDOWN}])
        def short():
            began = time.thread_time()
            while time.thread_time() < began + 0.002:
                pass
        def between_steps():
            short()
            square @ square
    """).started()
    profile = WindowProfile(stored(job.capture(active=2, detail=detail, sample_s=2)))
    assert states_in(profile.samples, "short")[ThreadState.PYTHON] > 0
    assert job.value("sys.getswitchinterval()") == 0.005


def test_python_native_code_and_sleep_are_told_apart_on_every_thread(launch):
    job = launch(f"""
        import threading
        square = torch.ones(2 * [{900 // SLOWDOWN}])
        def python(): sum(n for n in range({400_000 // SLOWDOWN}))
        def native(): square @ square
        def asleep(): time.sleep(0.02)
        def between_steps(): python(), native(), asleep()
        threading.Thread(target=time.sleep, args=[999], name="idle", daemon=True).start()
    """).started()
    profile = WindowProfile(stored(job.capture(active=2, sample_s=1.5)))
    expected = {
        "python": ThreadState.PYTHON,
        "native": ThreadState.NATIVE,
        "asleep": ThreadState.BLOCKED,
    }
    for function, state in expected.items():
        others = set(expected.values()) - {state}
        counts = states_in(profile.samples, function)
        assert counts[state] > sum(counts[other] for other in others), counts
    ((name, idle),) = profile.other_threads.items()
    assert name.startswith("idle") and {s.state for s in idle} == {ThreadState.BLOCKED}


@pytest.mark.parametrize("start", ["fork", long("spawn")])
def test_a_running_worker_is_sampled_in_each_window_and_only_then(launch, tmp_path, start):
    (script := tmp_path / "loads.py").write_text(LOADER_JOB % start)
    job = launch(command=[script], cold=start == "spawn").started()
    for _ in range(2):
        trace = job.capture(active=20, sample_s=1.5)
        found = stored(trace)
        times = [at for worker in found.workers for at in worker.time_ns]
        assert len(set(times)) == len(times) > 3 and min(times) > found.periods[0].start_ns - 1e8
        (first,) = {worker.pid for worker in found.workers}
        assert [(each.dataset, each.pids) for each in found.loaders] == [("Rows", [first])]
        assert "Rows.__getitem__" in {f.function for each in found.workers for f in each.frames}
    assert not Path(request_folder(job.process.pid)).exists()


def test_locals_end_with_their_function_while_it_is_sampled(launch):
    """One that lingered could hold a tensor, or a view that stops a buffer from being closed."""
    job = launch("""
        sys.addaudithook(lambda event, arguments: None)  # As filelock does.
        from stepscope.job.capture import collectors as stack_samples
        stack_samples.JOB_PERIOD_S = 0.0005
        sys.setswitchinterval(1e-5)
        pause, buffer, refused = 0, bytearray(8), 0
        def reads(depth):
            view = memoryview(buffer)
            return reads(depth - 1) if depth else sum(range(500))
        def between_steps():
            global refused
            for _ in range(300):
                reads(60)
                try: buffer.append(0)
                except BufferError: refused += 1
    """).started()
    found = stored(job.capture(detail="light", sample_s=2))
    assert len(found.job.time_ns) > 10 and job.value("refused") == 0


def test_an_audit_hook_runs_only_before_frames_and_threads_are_read():
    """Its bytecode lets other threads run, and return from those frames, or end."""
    code = """
        import sys, threading, time
        from stepscope.job.native import thread_states
        from stepscope.job.sampling.stacks import current_stacks
        for _ in range(9):
            threading.Thread(target=time.sleep, args=[99], daemon=True).start()
        events = []
        thread_states.idents_by_state(), current_stacks()
        sys.addaudithook(lambda event, _: events.append(event))
        idents, stacks = thread_states.idents_by_state(), current_stacks()
        assert set(idents.values()) == set(stacks) and len(stacks) == 10
        assert len(events) <= 2 and events[-1] == "sys._current_frames", events
        assert stacks[threading.get_ident()][-1][0] is sys._getframe().f_code
    """
    python(code)


def test_reading_frames_sets_off_no_collection():
    """A finaliser would let the other thread go on, and leave its frames half made."""
    code = """
        import gc, threading, time
        from stepscope.job.sampling.stacks import current_stacks
        def deep(n): return deep(n - 1) if n else time.sleep(99)
        threading.Thread(target=deep, args=[900], daemon=True).start()
        time.sleep(0.2)
        collections = []
        gc.callbacks.append(lambda *_: collections.append(gc.get_count()[0]))
        gc.collect(); collections.clear(); gc.set_threshold(100)
        depth = max(map(len, current_stacks().values()))
        print(depth > 900, max(collections) > 300, gc.isenabled())
    """
    assert warm_python(code).stdout.split() == ["True"] * 3


def test_speedscope_gets_every_sample(job, tmp_path):
    trace = job.capture(active=30)
    assert cli("report", trace.parent, "--speedscope", tmp_path / "out.json").returncode == 0
    exported = json.loads((tmp_path / "out.json").read_text())
    ((_, _, taken),) = threads_of(stored(trace).job)
    (profile,) = exported["profiles"]
    assert len(profile["samples"]) == len(profile["weights"]) == len(taken) > 10
    leaves = Counter(exported["shared"]["frames"][s[-1]]["name"] for s in profile["samples"])
    assert leaves.most_common(1)[0][0].startswith("loop:")


@pytest.mark.parametrize("damage", [lambda t: t[:200], lambda t: t.replace("[0,", "[99999,")])
def test_damaged_samples_cost_only_themselves(job, damage):
    trace = job.capture(active=30)
    path = trace.parent / "rank0.samples"
    path.write_text(damage(json.dumps(json.loads(path.read_text()))))
    report = analyse(trace)
    assert len(report.ranks[0].steps) == 30 and report.ranks[0].sampled is None
    assert any("stack samples are left out" in note for note in report.notes)


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        (
            "0::/pod/job",
            {
                "pod/cpu.max": "150000 100000",
                "pod/cpu.stat": "usage_usec 9\nthrottled_usec 2000000",
                "pod/job/cpu.max": "max 100000",
                "pod/job/cpu.stat": "throttled_usec 0",
            },
            (1.5, 2.0),
        ),
        (
            "4:memory:/other\n3:cpu,cpuacct:/not/mounted/here",
            {
                "cpu/cpu.cfs_quota_us": "50000",
                "cpu/cpu.cfs_period_us": "100000",
                "cpu/cpu.stat": "throttled_time 3000000000",
            },
            (0.5, 3.0),
        ),
        ("0::/", {"cpu.stat": "usage_usec 9"}, (None, None)),
    ],
)
def test_the_tightest_cpu_quota_is_found(tmp_path, membership, files, expected):
    for name, text in {**files, "self/cgroup": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cpu_use.limit(tmp_path, tmp_path) == expected


def test_a_sample_that_costs_much_thins_out_only_the_later_ones(monkeypatch):
    monkeypatch.setattr(sampler, "_FIRST_SAMPLES", 5)
    monkeypatch.setattr(
        sampler.SampleCost, "sample_taken", lambda cost: setattr(cost, "ns", 300_000)
    )
    taker = sampler.Sampler(threading.get_ident(), threading.get_native_id(), 0.01)
    with ExitStack() as undo:
        taker.run(undo, lambda: len(taker.process.weight_us) < 7)
    assert taker.process.weight_us[:7] == [10_000] * 5 + [30_000] * 2
