"""The watch and the step count on an asynchronous device. It is a double; no GPU is used."""

import textwrap

import numpy as np
import pytest
from harness import cli, steps_in, write_config
from rank_harness import forked_ranks, until_ranks
from watch_harness import column, lines

from stepscope.analysis import analyse
from stepscope.store import step_log, step_sources

ON_A_DEVICE = """
import async_device as device
device.install()
pause, forward_s = 0, 0.02
layers = model.module if hasattr(model, "module") else model
layers.register_forward_hook(lambda *_: device.launch(forward_s))
layers[0].weight.register_hook(lambda _: device.launch(0.04))
optimizer.register_step_pre_hook(lambda *_: device.launch(0.01))
"""


def on_a_device(launch, tmp_path, setup="", **config):
    write_config(tmp_path / "control", config)
    return launch(ON_A_DEVICE + textwrap.dedent(setup)).started()


def median(job):
    return (job.status()["recent"] or {"median": {}})["median"]


def test_each_phase_is_timed_on_the_device_and_never_waited_for(launch, tmp_path):
    job = on_a_device(launch, tmp_path)
    job.until(lambda: job.status()["step"] > 50 and "device_forward_us" in median(job))
    for phase, true_us in (("forward", 20_000), ("backward", 40_000), ("optimizer", 10_000)):
        assert median(job)[f"device_{phase}_us"] == pytest.approx(true_us, rel=0.3)
    assert job.value("device.waits") == [] and job.value("device.Event.made") <= 4096
    assert median(job)["device_busy_us"] == pytest.approx(70_000, rel=0.1)
    assert "on the device" in cli("top", job.control, "--once").stdout
    logged = [us for line in lines(job, "device_steps") for us in line["forward_us"]]
    assert min(logged) == pytest.approx(20_000, rel=0.2)


def test_device_time_can_be_switched_off(launch, tmp_path):
    job = on_a_device(launch, tmp_path, device_time=False)
    job.until(lambda: median(job))
    assert job.value("device.Event.made") == 0


def test_a_step_takes_as_long_as_on_the_device_wherever_the_host_waits(launch, tmp_path):
    setup = "def between_steps(): step % 8 or device.drain()"
    job = on_a_device(launch, tmp_path, setup, slow_step_factor=4)
    job.until(lambda: job.status()["step"] > 70 and "device_busy_us" in median(job))
    assert job.status()["step_time_s"] == pytest.approx(0.07, rel=0.1)
    on_the_host = sorted(column(job, "wall_us"))
    assert on_the_host[len(on_the_host) // 2] < 35_000 and len(lines(job, "slow_step")) < 3


COSTLY_EVENTS = """
import async_device as device
device.install()
record = device.Event.record
device.Event.record = lambda event: time.sleep(0.002) or record(event)
"""


@pytest.mark.long
def test_costly_events_are_recorded_in_fewer_steps_unless_all_are_asked_for(launch, tmp_path):
    def timed(job):
        return [step for line in lines(job, "device_steps") for step in line["step"]]

    write_config(tmp_path / "asked/control", {"device_time": True})
    asked, job = launch(COSTLY_EVENTS, folder=tmp_path / "asked"), launch(COSTLY_EVENTS).started()
    job.until(lambda: len(timed(job)) > 50 and "device_busy_us" in median(job))
    # Each takes 6 ms of a step of 36, and the first 40 are free.
    assert timed(job)[39] == timed(job)[0] + 39
    assert len(timed(job)) < 44 + timed(job)[-1] / 15 and "stepscope:" not in job.output
    steps = timed(asked)
    assert steps == [*range(steps[0], steps[-1] + 1)]


@pytest.mark.parametrize(("pause_s", "least", "most"), [(0, 0.9, 1), (0.4, 0, 0.75)])
@pytest.mark.thorough
def test_a_device_is_busy_though_a_pass_overflows_its_queue(launch, tmp_path, pause_s, least, most):
    setup = f"""
        import async_device as device
        device.install()
        pause = 0
        def many(count, first_s=0):
            time.sleep(first_s)
            for _ in range(count):
                device.launch(40e-6)
        model.register_forward_hook(lambda *_: many(3000))
        model[0].weight.register_hook(lambda _: many(6000, {pause_s}))
    """
    job = launch(setup).started()
    job.until(lambda: job.status()["step"] > 12 and "device_busy_us" in median(job))
    assert least <= median(job)["device_busy_us"] / median(job)["wall_us"] <= most


def test_no_event_goes_to_a_device_that_the_job_does_not_use(launch, tmp_path):
    setup = """
        torch.cuda.device_count = lambda: 2
        torch._C._cuda_hasPrimaryContext = lambda index: index == 1
    """
    job = on_a_device(launch, tmp_path, setup)
    job.until(lambda: "does not train on its current device" in job.output)
    assert job.value("device.Event.made") == 0


def test_a_job_that_only_initialises_cuda_is_on_the_cpu(launch, tmp_path):
    job = on_a_device(launch, tmp_path, "device.Allocator.reserved = 0")
    job.until(lambda: median(job))
    assert job.status()["device"] == "CPU" and job.value("device.Event.made") == 0
    job.do("device.Allocator.reserved = 2 << 30")
    job.until(lambda: job.status()["device"] == "CUDA")


@pytest.mark.parametrize(
    ("fault", "phase", "reported"),
    [
        ("forward_s += 0.06 * rank", "forward on its device", "is slow in forward on its device"),
        ("pause = 0.06 * rank", "no known", "does something else, in loop"),
    ],
)
@pytest.mark.thorough
def test_top_tells_a_slow_device_from_a_slow_host(launch, tmp_path, fault, phase, reported):
    write_config(tmp_path / "control", {"device_time": True})
    loop = "batches = iter(torch.utils.data.DataLoader(range(10**6)))\n"
    loop += "def between_steps(): device.drain(), next(batches)\n"
    setup = ON_A_DEVICE + loop + fault
    job = until_ranks(launch(command=forked_ranks(2, setup=setup)), 2)
    job.until(lambda: all(s["step"] > 20 and s["recent"] for s in job.statuses()))
    named, by_samples = (
        f"wait for rank 1, which {how}" for how in (f"is slow in {phase}", reported)
    )
    job.until(lambda: named in cli("top", job.control, "--once").stdout, timeout=30)
    job.until(lambda: by_samples in cli("report", job.control).stdout, timeout=30)


@pytest.mark.long
def test_a_failing_event_switches_only_device_time_off(launch, tmp_path, unharmed):
    job = on_a_device(launch, tmp_path, "device.Event.query = None", device_time=True)
    job.until(lambda: "device time is off" in job.log and median(job))
    unharmed(job)
    assert job.output.count("device time is off") == 1


GRAPHED = """
graph, eager_step = torch.cuda.CUDAGraph(), train_step
def train_step():
    global step
    if step < 8:
        return eager_step()
    if step == 8:
        graph.capture_begin()
        {captured}
        graph.capture_end()
        step = 8
    graph.replay()
    device.drain()
    step += 1
"""


def test_a_replayed_graph_that_holds_the_optimizer_is_a_step(launch, tmp_path):
    setup = GRAPHED.format(captured="eager_step()")
    job = on_a_device(launch, tmp_path, setup, device_time=True, hang_s=2)
    job.until(lambda: job.status()["step"] > 30)
    assert len(steps_in(job.capture(active=2))) == 2
    counted = "sys.modules['stepscope.job.step_counter'].counter.count"
    assert job.value(f"{counted} - step") == 0 and lines(job, "hang") == []


def test_work_with_no_step_is_no_hang_and_status_says_what_to_set(launch, tmp_path):
    job = on_a_device(launch, tmp_path, GRAPHED.format(captured="device.launch(0.01)"), hang_s=1)
    job.until(lambda: "STEPSCOPE_STEP" in cli("status", job.control).stdout)
    job.until(lambda: job.value("step") > 300)
    assert lines(job, "hang") == []
    job.do("train_step = lambda: time.sleep(99)")
    job.until(lambda: lines(job, "hang"))


def test_a_direct_call_of_the_autograd_engine_is_backward(launch):
    job = launch("""
        def backward(loss):
            engine = torch.autograd.Variable._execution_engine
            engine.run_backward((loss,), (torch.ones(()),), False, False, (), True, True)
        torch.Tensor.backward = backward
        model[0].weight.register_hook(lambda _: time.sleep(0.03))
    """).started()
    assert job.until(lambda: median(job))["backward_us"] > 30_000
    light = job.capture(active=2, detail="light")
    assert light.read_text().count('"name": "Backward"') == 2
    assert analyse(light).phases_us["backward"] > 30_000


@pytest.mark.thorough
def test_a_rollout_before_every_fourth_step_is_neither_slow_nor_a_hang(launch, tmp_path):
    write_config(tmp_path / "control", {"hang_s": 1})
    job = launch("between_steps = lambda: time.sleep(1.6 * (step % 4 == 0))").started()
    job.until(lambda: 25 in column(job, "step"))
    assert [
        line for kind in ("slow_step", "hang") for line in lines(job, kind) if line["step"] > 12
    ] == []


def test_no_dump_queries_the_device_from_a_captures_first_call_to_its_last(launch, tmp_path):
    job = on_a_device(launch, tmp_path)
    job.do("""
        from stepscope.job.backends import device_access
        free = []
        def note(self):
            with device_access.graph_capture_held_back() as is_free:
                free.append(is_free)
        device._NativeGraph.capture_begin = device._NativeGraph.capture_end = note
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(), graph.capture_end(), note(None)
    """)
    assert job.value("free") == [False, False, True]


@pytest.mark.parametrize(("host_us", "expected"), [(8, [40, 40, 40]), (40, [8, 8, 104])])
def test_steps_that_are_left_out_keep_the_devices_pace_if_the_host_is_ahead(host_us, expected):
    steps = np.zeros((5, len(step_log.COLUMNS)), int)
    steps[:, :2] = list(enumerate([host_us, 8, 8, 104, host_us]))
    rows = np.zeros((2, len(step_sources.DEVICE_COLUMNS)), int)
    rows[:, :2] = [[0, 40], [4, 40]]
    assert step_log.with_device_times(steps, rows)[1:4, 1].tolist() == expected


def test_an_evaluation_among_steps_that_are_left_out_does_not_slow_the_others():
    steps = np.zeros((61, len(step_log.COLUMNS)), int)
    steps[:, :2] = [(n, 455 if n % 10 == 9 else 5) for n in range(61)]
    rows = np.zeros((41, len(step_sources.DEVICE_COLUMNS)), int)
    rows[:, :2] = [(n, 185 if n % 10 == 9 else 35) for n in (*range(40), 60)]
    left_out = step_log.with_device_times(steps, rows)[40:60, 1]
    assert left_out.tolist() == 2 * [*[35] * 9, 185]
