"""What needs a GPU. With DEVICE=sim, the tests that can are rehearsed on the simulated device."""

import os
import shutil

import pytest
from harness import TESTS, manifest_of, names, steps_in
from rank_harness import free_port
from watch_harness import lines

from stepscope.analysis import analyse

DEVICE = os.environ.get("DEVICE", "cuda")
ON_CUDA = f"big = torch.ones(128, 128, device={DEVICE!r}); between_steps = lambda: big @ big"
only_cuda = pytest.mark.skipif(DEVICE != "cuda", reason="the simulated device lacks it")


@pytest.fixture(autouse=True)
def a_device():
    has_cuda = shutil.which("nvidia-smi") and pytest.importorskip("torch").cuda.is_available()
    if DEVICE != "sim" and not has_cuda:
        pytest.skip("needs a CUDA device")


@pytest.fixture
def launch(launch):
    path = os.pathsep.join([str(TESTS / "doubles"), os.environ.get("PYTHONPATH", "")])
    return lambda *setup, **options: launch(*setup, **{"cold": True, "PYTHONPATH": path} | options)


@pytest.mark.parametrize("close", ["auto", "fast"])
@pytest.mark.parametrize("detail", ["full", "light"])
def test_windows_in_a_row_hold_kernels(launch, unharmed, close, detail):
    job = launch(ON_CUDA).started()
    job.do("pass")
    for _ in range(5):
        trace = job.capture(active=3, close=close, detail=detail)
        assert manifest_of(trace)["activities"] == ["CPU", DEVICE.upper()]
        assert len(steps_in(trace)) == 3 and len(names(trace, "kernel")) >= 3
    unharmed(job)


@pytest.mark.parametrize(
    "style",
    [
        "ddp",
        "compiled",
        *(pytest.param(s, marks=only_cuda) for s in ("fsdp2", "graphed", "graphs")),
    ],
)
def test_a_style_of_training_is_timed_and_captured_with_the_same_losses(launch, tmp_path, style):
    def start(folder, **environ):
        group = {"RANK": 0, "WORLD_SIZE": 1, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
        command = [TESTS / "jobs/styles_on_a_device.py", DEVICE, style]
        return launch(command=command, folder=tmp_path / folder, **group, **environ)

    plain, job = start("plain", PROF_CONFIG_PATH=""), start("armed").started()
    job.until(lambda: lines(job, "device_steps"))
    for close in ("stock", "fast"):
        trace = job.capture(active=3, close=close, sample_s=1)
        assert len(steps_in(trace)) == 3 and analyse(trace).ranks[0].device.kernels
    losses = job.losses
    plain.until(lambda: len(plain.losses) >= len(losses))
    assert plain.losses[: len(losses)] == losses and "device time is off" not in job.log


@only_cuda
def test_a_cpu_job_leaves_the_device_alone(launch):
    job = launch().started()
    by_its_optimizer = job.value("torch.cuda.is_initialized()")
    assert manifest_of(job.capture(activities=["CPU", "CUDA"]))["activities"] == ["CPU"]
    assert job.value("torch.cuda.is_initialized()") == by_its_optimizer


# A kernel that outlasts the test stands in for a receive that a pipeline has posted ahead.
POSTED = """
import faults
def post():
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(int(25e9))
"""


@only_cuda
@pytest.mark.parametrize("when", ["between steps", "in mid-step"])
def test_a_window_ends_while_another_stream_is_stuck(launch, when):
    job = launch(POSTED + ON_CUDA).started()
    job.do("torch.cuda._sleep(1); torch.cuda.Stream()")
    pause = "0" if when == "between steps" else "3"
    job.do(f"""
        longest, last, plain = 0, time.monotonic(), between_steps
        act = faults.once_in("recording", lambda: (plain(), post(), time.sleep({pause})), 0)
        def between_steps():
            global longest, last
            plain(), act()
            longest, last = max(longest, time.monotonic() - last), time.monotonic()
    """)
    trace = job.capture(active=3, max_window_s=600 if when == "between steps" else 2)
    assert names(trace, "kernel") and manifest_of(trace)["partial"] == (when == "in mid-step")
    assert job.value("longest") < 8


@only_cuda
def test_a_cut_spares_a_graph_that_is_being_captured(launch):
    setup = """
import faults
def capture():
    global graph, doubled
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        doubled = big * 2
        deadline = time.monotonic() + 20
        while faults.phase() != "idle" and time.monotonic() < deadline:
            time.sleep(0.01)
        doubled += 1
"""
    job = launch(setup + ON_CUDA).started()
    job.do("big * 2 + 1; between_steps = faults.once_in('recording', capture, 0)")
    assert manifest_of(job.capture(active=99, max_window_s=2))["partial"]
    assert job.value("graph.replay() or doubled.mean().item()") == 3
    job.finish()
