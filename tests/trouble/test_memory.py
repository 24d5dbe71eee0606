"""Leaks in real jobs, a lack of memory, and torch's snapshots."""

import pickle
import sys
import textwrap

import numpy as np
import pytest
import torch
from harness import cli, long, shared_data

from stepscope import classify
from stepscope.analysis import analyse
from stepscope.analysis.evidence import Evidence
from stepscope.analysis.metrics.memory_growth import COPIED, Series, leak_in
from stepscope.analysis.read.trouble import holders_in
from stepscope.analysis.rules.leaks import MemoryLeak
from stepscope.job.sampling import heap_scan
from stepscope.store.trouble import ITS_PAST

LEAKS = {
    "graphs": (
        """
        total, weight = 0, torch.ones(50_000, requires_grad=True)
        def between_steps():
            global total
            total = total + (weight * torch.ones(50_000)).sum()
        """,
        "between_steps (setup.py:5)",
    ),
    "tensors": (
        """
        class Meter:
            def __init__(self):
                self.history = {"outputs": [], "steps": []}
            def update(self):
                self.history["steps"].append(step)
                self.history["outputs"].append(torch.ones(50_000))
        meter = Meter()
        between_steps = meter.update
        """,
        "Meter.update (setup.py:7)",
    ),
    "objects": (
        """
        def loop(plain=loop):
            global between_steps
            seen = {}
            def between_steps():
                seen[step] = "x" * 200_000 + str(step)
            plain()
        """,
        "loop.between_steps (setup.py:6)",
    ),
    "an iterator": (
        """
        import itertools
        batches = itertools.cycle(torch.ones(50_000) for _ in itertools.count())
        between_steps = lambda: next(batches)
        """,
        "<module> (setup.py:3)",
    ),
    "a worker": (
        """
        class Rows(torch.utils.data.Dataset):
            cache = {}
            def __len__(self):
                return 10**6
            def __getitem__(self, index):
                self.cache[index] = torch.ones(50_000)
                return index
        batches = iter(torch.utils.data.DataLoader(Rows(), num_workers=1))
        between_steps = lambda: next(batches)
        """,
        "Rows.__getitem__ (setup.py:7)",
    ),
}
ON_A_DEVICE = """
import async_device as device
device.install()
def attend():
    device.Allocator.refuse(200 << 20)
"""


@pytest.mark.parametrize(
    "name", ["graphs", long("an iterator"), long("tensors"), long("objects"), long("a worker")]
)
def test_a_plain_capture_finds_the_line_that_keeps_memory(launch, tmp_path, name):
    setup, line = LEAKS[name]
    (script := tmp_path / "setup.py").write_text(textwrap.dedent(setup))
    job = launch(f"""
        sys.modules["setup"] = module = type(sys)("setup")
        module.__file__ = {str(script)!r}
        exec(compile(open(module.__file__).read(), module.__file__, "exec"))
    """).started()

    job.until(lambda: "memory_leak" in [f.kind for f in analyse(job.control).findings], timeout=90)
    holders = holders_in([job.capture(active=5).parent], 0).holders
    assert line in [
        str(classify.place(*classify.with_modules(each.lines[:1])))
        for each in holders
        if each.lines
    ]


def test_a_capture_does_not_clear_workers_that_gave_no_answer(launch):
    # A worker scans its heap between two batches, and this one is asked for no more.
    job = launch("""
        batches = iter(torch.utils.data.DataLoader(range(100), num_workers=1))
        next(batches)
    """).started()
    assert holders_in([job.capture(active=2, profile_memory=True).parent], 0) is None


@pytest.mark.parametrize(
    ("megabytes", "leaks"),
    [
        (lambda n: 500 + n, True),
        (lambda n: 500 + n + 300 * (n % 7 == 3), True),
        (lambda n: 500 + max(n - 45, 0), True),
        (lambda n: 500 + 10 * min(n, 70), False),
        (lambda n: 900 - 400 * 0.95**n, False),
        (lambda n: 500 + 30 * (n % 20), False),
        (lambda n: 500 + 300 * (n > 60), False),
    ],
)
def test_warm_up_and_caches_that_level_off_are_no_leak(megabytes, leaks):
    steps = np.arange(100.0)
    series = Series(
        0, "host", steps, steps, np.array([megabytes(n) * 2.0**20 for n in range(100)]), None
    )
    assert (leak_in(series) is not None) == leaks


def test_noise_is_no_leak():
    used = np.array([264, 260, 252, 259, 256, 301, 258, 260, 264, 264.5]) * 2**20
    steps = np.array([8, 17, 22, 27.5, 33, 39.5, 49, 60.5, 69, 72.5])
    assert leak_in(Series(0, "host", steps, steps, used, None)) is None


@pytest.mark.parametrize("caught", [True, False])
def test_a_refusal_saves_the_allocators_state(launch, caught):
    job = launch(ON_A_DEVICE).started()
    job.do(
        "try: attend()\nexcept RuntimeError: last_step = step + 5" if caught else "attend()",
        wait=False,
    )
    assert job.wait() == (0 if caught else 1)
    found = analyse(job.control).findings[0]
    assert (found.kind, found.where[1].function) == ("out_of_memory", "attend")
    assert "fragments 600.0 MiB" in found.evidence and ("went on" in found.evidence) == caught
    (snapshot,) = job.control.glob("stacks/*.oom.pickle")
    assert "600.0 MiB of 1.5 GiB are reserved but unused" in cli("report", snapshot).stdout


def test_a_failed_allocation_on_the_host_tells_what_is_held(job):
    job.do("torch.ones(10**15)", wait=False)
    assert job.wait() == 1
    found = analyse(job.control).findings[0]
    assert found.kind == "out_of_memory" and "parameters 644 B" in found.evidence


def test_a_lack_of_memory_names_the_largest_variable_and_each_modules_part(job):
    job.do(
        "net = torch.nn.Sequential(torch.nn.Linear(1000, 4000), torch.nn.ReLU())\n"
        "kept = {'scores': [torch.ones(2**20) for _ in range(60)], 'view': torch.ones(2**22)[:1]}\n"
        "loss = net(torch.ones(2000, 1000)).sum()\n"
        "torch.ones(10**15)",
        wait=False,
    )
    assert job.wait() == 1
    used = job.statuses()[0]["crash"]["memory"]
    largest = [(each["name"], each["bytes"] >> 20) for each in used["largest"][:2]]
    assert largest == [("kept['scores']", 240), ("kept['view']", 16)]
    module = used["modules"][0]
    assert (module["name"], module["parameters"]) == ("net.0", 4 * 1001 * 4000)
    assert module["activations"] == 4 * 2000 * (1000 + 4000) and used["requested"] == 4 * 10**15


def test_of_two_tensors_with_one_growing_graph_the_one_that_is_carried_over_is_its_holder():
    weight, hidden = torch.ones(3, requires_grad=True), torch.ones(3)
    scans = []
    for _ in range(3):
        hidden = (hidden * weight).tanh()
        loss = hidden.sum()  # noqa: F841
        scans.append(heap_scan.take([sys._getframe()], scans[0] if scans else None))
    holders = [each for each in heap_scan.grown(scans[0], scans[2]) if each.holds == ITS_PAST]
    assert [(each.name, each.lines[0].file) for each in holders] == [("hidden", __file__)]


def test_a_script_in_a_folder_that_is_named_as_we_are_is_the_users():
    assert heap_scan.is_users("/home/me/stepscope/train.py")
    assert not heap_scan.is_users(heap_scan.__file__)


def test_pages_that_workers_have_copied_count_when_the_copying_is_over():
    steps = np.arange(10.0)
    used = np.array([28, 300, 600, *[644] * 7]) * 2.0**20
    evidence = Evidence("run", memory=[Series(0, COPIED, steps, steps, used, 2**34, 0)])
    (finding,) = MemoryLeak().find(evidence, None)
    assert "616.0 MiB" in finding.summary


def test_a_window_records_the_allocators_history_and_turns_it_off(launch):
    job = launch(ON_A_DEVICE).started()
    capture = job.capture(profile_memory=True, activities=["CPU"]).parent
    assert job.value("device.Allocator.history") == ["all", None]
    assert analyse(capture).snapshots[0].unused_bytes == 600 << 20


@pytest.mark.parametrize("name", ["snapshot_expandable.pkl", "snapshot_with_multi_devices.pkl"])
def test_real_snapshots_agree_with_torchs_own_summary(name):
    from torch.cuda._memory_viz import segsum

    path = shared_data(f"memory/{name}")
    snapshots, raw = analyse(path).snapshots, pickle.loads(path.read_bytes())
    reserved_mib = sum(each.reserved_bytes for each in snapshots) / 2**20
    assert f"total_reserved: {reserved_mib:.1f}MiB" in segsum(raw)
    for each in snapshots:
        signs = {"alloc": 1, "free_completed": -1}
        levels = np.cumsum(
            [signs.get(e["action"], 0) * e["size"] for e in raw["device_traces"][each.device]]
        )
        assert each.peak_bytes == pytest.approx(
            each.allocated_bytes - levels[-1] + levels.max(), rel=0.01
        )
        assert each.peak_by_stack[0].where[0].function == "train_one_step"


def test_a_tensor_that_is_joined_with_each_result_is_a_holder():
    results = torch.ones(3 << 20)
    before = heap_scan.take([sys._getframe()])
    results = torch.cat([results, torch.ones(1 << 20)])
    (holder, *_) = heap_scan.grown(before, heap_scan.take([sys._getframe()], before))
    assert (holder.name, holder.count, holder.added) == ("results", 16 << 20, 4 << 20)
