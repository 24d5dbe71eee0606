import json
from collections import Counter

from close_paths import BOTH_PATHS
from harness import load_trace, manifest_of, names, steps_in, write_config

from stepscope.monitor.watch.steps import StepTimes

STOCK = """
def loop():
    while step < 9:
        if step == 4:
            stock.start()
        if step == 7:
            stock.stop()
            stock.export_chrome_trace("stock.json")
        train_step()
stock = torch.profiler.profile(record_shapes=True, with_stack=True, profile_memory=True)
"""


def content(path):
    found = Counter()
    for event in load_trace(path)["traceEvents"]:
        category, name, args = event.get("cat"), event.get("name"), event.get("args", {})
        if category == "cpu_op":
            found[name, str(args.get("Input Dims")), str(args.get("Input type"))] += 1
        elif name == "[memory]":
            found[name, args["Bytes"]] += 1
        elif category == "python_function" and name.startswith(("nn.Module", "torch/optim/adam")):
            found[name] += 1
    return found


@BOTH_PATHS
def test_the_trace_holds_what_stock_torch_records(launch, tmp_path, close):
    switches = {"record_shapes": True, "with_stack": True, "profile_memory": True}
    write_config(tmp_path / "ours/control", {"start_step": 4, "active": 3} | switches)
    ours = launch("last_step = 9", folder=tmp_path / "ours", STEPSCOPE_CLOSE=close)
    stock = launch(STOCK, folder=tmp_path / "stock", STEPSCOPE_DISABLE=1)
    assert ours.wait() == stock.wait() == 0
    got, expected = content(ours.traces()[0]), content(tmp_path / "stock/stock.json")
    assert len(expected) > 50 and any("nn.Module" in key for key in expected)
    # Ours begins inside the step before, so it also sees that step's batch and loss being freed.
    frees = {key for key in got | expected if key[0] == "[memory]" and key[1] < 0}
    assert all(abs(got.pop(key, 0) - expected.pop(key, 0)) <= 1 for key in frees)
    assert got == expected


HOOKED = """
loader = iter(torch.utils.data.DataLoader(range(10**6), generator=torch.Generator()))
def between_steps():
    with torch.profiler.record_function("mine"):
        next(loader)
hooked = lambda: (
    torch.nn.Module._call_impl, torch.autograd.backward, list(__import__("gc").callbacks),
    dict(vars(torch.profiler.record_function)),
)
"""


def test_a_light_window_has_phases_but_no_operators_and_leaves_no_hook(launch, unharmed):
    job = launch(HOOKED).started()
    job.do("before = hooked()")
    trace = job.capture(detail="light", active=2, with_stack=True)
    ranges = Counter(names(trace, "user_annotation"))
    for name in (
        "mine",
        "Forward#Sequential",
        "Forward#Dropout",
        "Backward",
        "Optimizer.step#Adam.step",
    ):
        assert ranges[name] == 2
    assert any("DataLoader" in name for name in ranges)
    assert not names(trace, "cpu_op") and not names(trace, "python_function")
    assert "ignores with_stack" in manifest_of(trace)["warnings"][0]
    assert job.value("hooked() == before")
    unharmed(job)


def test_windows_make_a_compiled_model_compile_nothing_new(launch):
    job = launch("""
        from torch._dynamo.testing import CompileCounter
        from torch._dynamo.utils import counters
        backend = CompileCounter()
        model = torch.compile(model, backend=backend)
        optimizer.step = torch.compile(optimizer.step, backend=backend)
    """).started()
    job.until(lambda: len(job.losses) > 5)
    compiled = job.value("[backend.frame_count, counters['frames']['total']]")
    for detail in ("light", "full"):
        assert len(steps_in(job.capture(detail=detail, active=3, with_stack=True))) == 3
    assert job.value("[backend.frame_count, counters['frames']['total']]") == compiled


def test_what_is_first_compiled_in_a_window_is_not_compiled_again(launch, tmp_path):
    write_config(tmp_path / "control", {"start_step": 3, "active": 3, "sample_s": 0})
    job = launch("""
        torch._dynamo.config.error_on_recompile, last_step = True, 12
        late = torch.compile(lambda batch: model(batch).sin(), backend="eager", fullgraph=True)
        between_steps = lambda: step > 3 and late(torch.ones(4, 8))
    """)
    assert job.wait() == 0 and job.traces(), job.output


def test_a_window_on_a_device_sets_no_hook_of_pythons(launch, tmp_path, simulated_device):
    """With one, a signal's handler could raise just before a `with` lets go of its lock."""
    write_config(tmp_path / "control", {"start_step": 3, "active": 3, "sample_s": 0})
    setup = """
        last_step, on_the_device = 9, torch.ones(64, 64, device="sim")
        def between_steps():
            assert sys.gettrace() is sys.getprofile() is None
            on_the_device @ on_the_device
    """
    job = launch(setup, cold=True, PYTHONPATH=simulated_device.strip())
    assert job.wait() == 0, job.output
    assert json.loads(next(tmp_path.glob("*/rank0.samples")).read_text())["lines"]["time_ns"]


def test_steps_that_stay_slow_after_a_window_draw_one_warning():
    def run(pace, windows, step_time):
        warnings, ticked_at = [], 0
        for index in range(50):
            ticked_at += 5 * step_time * (1 + index % 3 / 100)
            warnings.append(pace.sample(5 * index, ticked_at, windows, profiling=False))
        return [warning for warning in warnings if warning]

    pace = StepTimes()
    assert run(pace, 0, 0.1) == run(pace, 1, 0.102) == []
    (warning,) = run(pace, 2, 0.12)
    assert "121.2 ms, against 103.0 ms" in warning
