import json
import sys
import time

import pytest
from harness import ROOT, load_trace, names, python, steps_in, warm_python
from rank_harness import forked_ranks

from stepscope import Timers
from stepscope.analysis import analyse
from stepscope.job.backends import registry
from stepscope.manual import timers as timer_module


@pytest.fixture
def clock(monkeypatch):
    now = [100.0]
    monkeypatch.setattr(timer_module, "perf_counter", lambda: now[0])
    return lambda seconds: now.__setitem__(0, now[0] + seconds)


def test_spans_add_up_on_the_real_clock():
    timers, began = Timers(), time.perf_counter()
    for _ in range(2):
        with timers("a"):
            time.sleep(0.01)
    seconds, count = timers("a").elapsed(return_num=True)
    assert 0.02 <= seconds <= time.perf_counter() - began and count == 2
    assert timers("a").elapsed(return_num=True) == (0, 0)


def test_reading_a_running_timer_leaves_it_running(clock):
    timer = Timers()("a")
    timer.start()
    clock(1)
    assert timer.elapsed(reset=False, return_num=True) == (1, 1)
    clock(1)
    assert timer.elapsed(return_num=True) == (2, 1)
    clock(4)
    timer.stop()
    assert timer.elapsed(return_num=True) == (4, 1)


def test_unpaired_calls_name_the_timer_and_lose_nothing(clock):
    timer = Timers()("forward")
    with pytest.raises(RuntimeError, match="'forward' is not started"):
        timer.stop()
    with pytest.raises(RuntimeError, match="'forward' is already started"), timer:
        clock(3)
        timer.start()
    assert timer.elapsed(reset=False) == 3
    timer.start()
    timer.reset()
    assert timer.elapsed(return_num=True) == (0, 0)


def test_log(clock):
    timers = Timers()
    for name, seconds in (("a", 60), ("a", 120), ("b", 30)):
        with timers(name):
            clock(seconds)
    timers("unused")
    assert timers.log(reset=False, e2e_cost=10) == (
        "time (min) | e2e_cost: 10 | a: 3 (count 2, avg 1.5, 30.0%) "
        "| b: 0.5 (count 1, avg 0.5, 5.0%)"
    )
    assert timers.log(["b", "later"], 2, return_dict=True, unit="s")[1] == {"b": 15}
    assert timers.log(skip_zero=False, return_dict=True)[1] == {"a": 3, "b": 0, "unused": 0}
    assert timers.log() == "time (min)"


@pytest.mark.parametrize("wrong", [{"normalizer": 0}, {"e2e_cost": -1}, {"unit": "days"}])
def test_a_refused_log_resets_nothing(clock, wrong):
    timers = Timers()
    with timers("a"):
        clock(1)
    with pytest.raises(ValueError, match=next(iter(wrong))):
        timers.log(**wrong)
    assert timers("a").elapsed() == 1


def test_write_to_a_real_tensorboard_writer(clock, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from torch.utils.tensorboard import SummaryWriter

    timers = Timers()
    with timers("forward"):
        clock(6)
    with SummaryWriter(tmp_path) as writer:
        timers.write(["forward"], writer, 7, normalizer=2)
        timers.write("forward", writer, 8, reset=True)
        timers.write(None, writer, 9)
    scalars = EventAccumulator(str(tmp_path)).Reload().Scalars("forward-time")
    assert [(scalar.step, scalar.value) for scalar in scalars] == [(7, 3), (8, 6), (9, 0)]


class Device:
    """A stream that runs queued work only when someone waits for it."""

    def __init__(self, clock):
        self.clock, self.queued, self.done, self.capturing = clock, 0, 0, False
        device = self

        class Event:
            def __init__(self, enable_timing):
                assert enable_timing

            def record(self):
                self.at = device.queued

            def query(self):
                return device.done >= self.at

            def synchronize(self):
                device.synchronize(self.at)

            def elapsed_time(self, other):
                assert self.query() and other.query()
                return (other.at - self.at) * 1000

        self.Event = Event

    def is_initialized(self):
        return True

    def is_current_stream_capturing(self):
        return self.capturing

    def synchronize(self, until=None):
        until = max(self.queued if until is None else until, self.done)
        self.clock(until - self.done)
        self.done = until


@pytest.fixture
def device(monkeypatch, clock):
    monkeypatch.setitem(sys.modules, "torch_npu.npu", Device(clock))
    return registry.current_backend().runtime


@pytest.mark.parametrize(
    "mode, seconds, waited", [("sync", 2, 7), ("events", 2, 0), ("host", 0, 0)]
)
def test_device_work_counts_for_the_span_that_queued_it(device, mode, seconds, waited):
    device.queued += 5
    with Timers(mode)("a") as timer:
        device.queued += 2
    assert device.done == waited
    assert timer.elapsed() == seconds


@pytest.mark.parametrize("mode", ["sync", "events"])
def test_a_graph_capture_is_left_alone(device, mode):
    device.capturing = True
    with Timers(mode)("a") as timer:
        device.queued += 2
    assert timer.elapsed() == 0 and device.done == 0


def test_minimum_and_maximum_across_real_ranks(launch, tmp_path):
    (tmp_path / "job.py").write_text("""
import json, torch.distributed as dist, stepscope
from stepscope.manual import timers as timer
dist.init_process_group("gloo")
rank, timers = dist.get_rank(), stepscope.Timers()
timer.perf_counter = iter([0, 1 + 2 * rank, 0, 5]).__next__
for name in ["both", "last"][: rank + 1]:
    with timers(name): pass
result = timers.min_max(), timers.log(unit="s", across_ranks=True)
json.dump(result, open(f"rank{rank}", "w"))
dist.barrier()
dist.destroy_process_group()
""")
    job = launch(command=forked_ranks(2, script=tmp_path / "job.py"), PROF_CONFIG_PATH="")
    assert job.wait() == 0, job.output
    spreads, line = json.loads((tmp_path / "rank0").read_text())
    assert spreads == {"both": [1, 3], "last": [5, 5]}
    assert "both: 1 (count 1, avg 1, min 1, max 3) | last: 0 (count 0, avg 0, min 5, max 5)" in line


TIMED = """
import stepscope
timers, profiler, advanced = stepscope.Timers(), stepscope.Profiler(), stepscope.AdvancedProfiler()
plain_step = train_step
def train_step():
    with timers("whole step"):
        with profiler.profile('say "hi"\\\\\\n'), advanced.profile("advanced"):
            torch.ones(1)
        plain_step()
"""


@pytest.mark.parametrize("detail", ["full", "light"])
def test_spans_show_in_a_live_capture_and_its_report(launch, unharmed, detail):
    job = launch(TIMED).started()
    trace = job.capture(active=3, detail=detail)
    ranges = names(trace, "user_annotation")
    assert [ranges.count(name) for name in ("whole step", "say 'hi'__", "advanced")] == [3, 3, 3]
    assert ranges.count("whole step (continued)") == 2
    events = [e for e in load_trace(trace)["traceEvents"] if e.get("cat") == "user_annotation"]
    spans = [(event["ts"], event["ts"] + event["dur"]) for event in events]
    assert not [(a, b) for a, b in spans for c, d in spans if a < c < b - 0.01 and b + 0.01 < d]
    reported = {o.name: o.calls_per_step for o in analyse(trace).operators if o.kind == "range"}
    assert reported["whole step"] == reported["advanced"] == 1
    unharmed(job, with_stack=True)


def test_a_span_that_outlives_its_window_harms_no_later_one(launch, unharmed):
    job = launch("""
        import stepscope
        from stepscope.job.backends import marks
        epoch, windows = stepscope.Timers()("epoch"), []
        def between_steps():
            if marks.current is not None and marks.current not in windows:
                if windows:
                    epoch.stop()
                windows.append(marks.current)
                epoch.start()
    """).started()
    for _ in range(3):
        trace = job.capture(active=2)
        events = [e for e in load_trace(trace)["traceEvents"] if e.get("name") == "epoch"]
        assert len(steps_in(trace)) == 2 and len(events) == 1 and 0 < events[0]["dur"] < 60e6
    unharmed(job)


def test_timers_load_nothing_heavy():
    code = "import sys, stepscope\nwith stepscope.Timers()('a'): pass\nprint(*sys.modules)"
    assert not {"torch", "numpy", "pydantic"} & set(python(code).stdout.split())


def test_the_example(tmp_path):
    output = warm_python((ROOT / "examples/timers.py").read_text(), cwd=tmp_path).stdout
    assert output.count("optimizer: ") == output.count("time (s)") == 3
