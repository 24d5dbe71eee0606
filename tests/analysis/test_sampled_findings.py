"""Findings that name a place. `benchmarks/findings.py` is the long form."""

import textwrap

import pytest
import traces
from harness import cli

from stepscope.analysis import analyse
from stepscope.store import samples
from stepscope.store.files import encode_document
from stepscope.store.samples import Frame, State

pytestmark = pytest.mark.flaky(reruns=1)

# By name: the job's setup, the finding's kind, and the function that it names.
FAULTS = {
    "a metric": (
        """
        import statistics
        def metric(): return [statistics.stdev(range(9)) for _ in range(2000)]
        def between_steps(): metric()
        """,
        "user_code",
        "metric",
    ),
    "a logger": (
        """
        import logging
        class Remote(logging.Handler):
            def emit(self, record): time.sleep(0.04)
        logging.getLogger().addHandler(Remote())
        def between_steps(): logging.warning("step")
        """,
        "logging",
        "Remote.emit",
    ),
    "a loader by hand": (
        """
        def get_batch(): time.sleep(0.04)
        def between_steps(): get_batch()
        """,
        "data_loading",
        "get_batch",
    ),
    "a thread with the GIL": (
        """
        import threading
        def spin():
            while True: sum(range(100))
        threading.Thread(target=spin, daemon=True).start()
        """,
        "gil_contention",
        "spin",
    ),
    "tiny operators": (
        """
        class Cell(torch.nn.Module):
            def forward(self, x):
                for _ in range(500): x = x.tanh() * 1.01
                return x
        model.append(Cell())
        """,
        "small_operators",
        "Cell.forward",
    ),
    "workers that restart": (
        """
        import itertools
        options = {"num_workers": 1, "worker_init_fn": lambda _: time.sleep(0.2)}
        def epochs():
            while True: yield from torch.utils.data.DataLoader(range(2), **options)
        between_steps = epochs().__next__
        """,
        "worker_startup",
        "epochs",
    ),
    "a forward hook": (
        """
        def watch(*_): torch.rand(400_000).sort()
        model[0].register_forward_hook(watch)
        """,
        "hook",
        "watch",
    ),
    "a gradient hook": (
        """
        def watch(_): torch.rand(400_000).sort()
        model[0].weight.register_hook(watch)
        """,
        "hook",
        "watch",
    ),
    "a sampler beside workers": (
        """
        def indices():
            while True: yield time.sleep(0.04) or 0
        loader = torch.utils.data.DataLoader([1], sampler=indices(), num_workers=1)
        between_steps = iter(loader).__next__
        """,
        "data_loading",
        "indices",
    ),
    "NumPy between two operators": (
        """
        import numpy
        big = numpy.ones(8_000_000)
        def grow(): numpy.sqrt(big)
        def train_step():
            output = model(torch.ones(4, 8))
            grow()
            output.sum().backward()
            optimizer.step()
        """,
        "user_code",
        "grow",
    ),
    "anomaly detection": (
        """
        model.extend(torch.nn.Tanh() for _ in range(100))
        torch.autograd.set_detect_anomaly(True)
        """,
        "debug_mode",
        None,
    ),
}


def findings(report):
    """Other tests share the cores."""
    return [finding for finding in report.findings if finding.kind != "cpu_contention"]


@pytest.mark.parametrize("name", FAULTS)
def test_the_first_finding_names_the_cause(launch, name):
    setup, kind, function = FAULTS[name]
    job = launch("pause = 0\n" + textwrap.dedent(setup)).started()
    first = findings(analyse(job.capture(active=3, sample_s=2)))[0]
    assert (first.kind, first.where[0].function if first.where else None) == (kind, function)


def test_one_collection_is_a_note_and_no_finding(launch):
    job = launch("""
        import faults, gc
        garbage = [[] for _ in range(3_000_000)]
        between_steps = faults.once_in("recording", lambda: (time.sleep(0.5), gc.collect()), 0)
        gc.disable()
    """).started()
    report = analyse(job.capture(active=30))
    assert "garbage_collection" not in [finding.kind for finding in report.findings]
    assert any("One garbage collection" in note for note in report.notes)


def test_an_evaluation_is_named_and_set_apart(launch):
    job = launch("""
        def evaluate():
            with torch.no_grad():
                for _ in range(30): model(torch.ones(40_000, 8))
        def between_steps():
            if step % 12 == 0: evaluate()
    """).started()
    report = analyse(job.capture(active=12))
    (apart,) = [step for step in report.ranks[0].steps if step.set_apart]
    assert report.step_us < apart.duration_us / 3
    assert any(f"Step {apart.step} took" in note and "evaluate" in note for note in report.notes)


def test_the_terminal_gives_the_call_path_and_the_page_a_link(launch, browser, tmp_path):
    job = launch("def upload(): time.sleep(0.04)\ndef between_steps(): upload()").started()
    trace = job.capture(active=20)
    assert findings(analyse(trace))[0].saving_us == pytest.approx(40_000, rel=0.25)
    said = cli("report", trace, "--html", tmp_path / "report.html").stdout
    assert said.index("loop (train.py:") < said.index("between_steps (")
    page = browser(tmp_path / "report.html")

    def width(name):
        return page.find_element("css selector", f"#samples .frame[title^='{name}']").size["width"]

    whole = width("between_steps")
    page.find_element("partial link text", "upload").click()
    assert width("upload") > whole


def on_a_device(folder, kernel_start_us):
    """Steps of 100 ms. The first 40 go to `metric`, and a kernel runs from then or before."""
    events, process = [], samples.Process(1, threads=[samples.Thread("MainThread", True)])
    main = Frame("main", "/job/train.py", 9, "__main__")
    backward = Frame("backward", "/site-packages/torch/autograd.py", 1, "torch.autograd")
    process.frames = [main, Frame("metric", "/job/train.py", 3, "__main__"), backward]
    process.stacks = [[0, 1], [0, 2]]
    for step in range(10):
        start = 100_000 * (step + 1)
        events += [traces.step(step, start, 100_000)]
        events += traces.launch(
            "gemm", start + 1, start + kernel_start_us, 99_990 - kernel_start_us
        )
        for at in range(5_000, 100_000, 10_000):
            process.threads[0].sample.append(len(process.time_ns))
            process.threads[0].stack.append(int(at > 40_000))
            process.threads[0].state.append(State.NATIVE if at > 40_000 else State.PYTHON)
            process.time_ns.append(1000 * (start + at))
            process.weight_us.append(10_000)
            process.step.append(step)
    period = samples.Period(True, 10**8, 11 * 10**8, 0, 10, samples.CpuUse(1, 1, 0, 1, None))
    settings = samples.Settings("CUDA", 1, 8, None, 1, {"float32": 9}, [], [])
    trace = traces.write(folder / "rank0.pt.trace.json", events)
    document = samples.Samples(samples.VERSION, process, [main], [period], [], [], [], settings)
    (folder / "rank0.samples").write_bytes(encode_document(document))
    return analyse(trace).findings


def test_host_time_counts_only_while_the_device_starves(tmp_path):
    assert on_a_device(tmp_path / "busy", 10) == []
    (starved,) = on_a_device(tmp_path / "starved", 40_000)
    assert str(starved.where[0]) == "metric (train.py:3)"
    assert starved.saving_us == pytest.approx(40_000, rel=0.1)
