"""Jobs whose host runs ahead of the device, asked in all three ways. The device is simulated."""

from types import SimpleNamespace

import numpy as np
import pytest
import traces
from harness import shared_data
from recordings import NAMES, recording, report_on, truth_of

from stepscope.analysis import analyse
from stepscope.analysis.model.flops import known_tflops
from stepscope.analysis.model.spans import Spans
from stepscope.analysis.trace.at_samples import places_of_calls
from stepscope.report.sections import answer
from stepscope.store.samples import Frame, Lines

HEALTHY = """never_waits reads_every_fifth_loss reads_the_loss_before_backward hidden_python
hidden_loading hidden_behind_forward only_rank_0_logs"""
WAYS = {"run": "device-{}", "capture": "device-{}/capture"}


def asked(name, way):
    return report_on(WAYS[way].format(name))


def attached(name):
    return analyse(recording(name).parent / "attached")


def function_of(finding):
    """A planted function may do its work in the kit's helper."""
    return next(place.function for place in finding.where if place.file != "kit.py")


def true_saving(name):
    return pytest.approx(truth_of(f"device-{name}")["saving_us"], rel=0.25)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", HEALTHY.split())
def test_host_time_behind_a_busy_device_is_no_finding(name, way):
    report = asked(name, way)
    assert report.findings == report.suspects == [] and report.straggler is None


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("name", "kind", "function"),
    [
        ("python_with_no_loader", "user_code", "summarise"),
        ("upload_that_is_half_hidden", "user_code", "upload"),
        ("slow_loading", "data_loading", "decode"),
        ("python_in_the_model", "python_in_model", "Positions.forward"),
    ],
)
def test_host_time_counts_for_as_long_as_the_device_starves(name, kind, function, way):
    (finding,) = asked(name, way).findings
    assert (finding.kind, function_of(finding)) == (kind, function)
    assert finding.saving_us == true_saving(name)


def test_steps_that_are_long_on_the_device_have_the_place_where_the_host_waits_for_them():
    (finding,) = asked("frequent_evaluation", "run").findings
    assert function_of(finding) == "evaluate"


def test_a_wait_for_the_device_does_not_count_for_the_function_around_it():
    finding = asked("host_slows", "capture").findings[0]
    assert function_of(finding) == "summarise" and "behind the device's work" in finding.remedy


@pytest.mark.parametrize("name", ["metric", "metric_before_backward"])
def test_kernels_beside_training_have_the_function_that_launched_them(name):
    (finding,) = asked(name, "capture").findings
    assert (finding.kind, function_of(finding)) == ("device_work", "retrieval_score")
    assert finding.saving_us == true_saving(name)


@pytest.mark.parametrize(
    ("sampled", "named"),
    [
        ({50: 44, 150: 27, 250: 49}, [27]),
        ({50: 27, 250: 27}, [27]),
        ({50: 44, 250: 49}, []),
        ({50: 44}, []),
    ],
)
def test_a_call_has_a_line_only_if_the_samples_leave_no_other(sampled, named):
    frames = [Frame("train", "/job/train.py", line, "__main__") for line in sampled.values()]
    each = list(range(len(frames)))
    lines = Lines(frames, [[n] for n in each], list(sampled), each)
    profile = SimpleNamespace(stored=SimpleNamespace(lines=lines, loop=[]))
    timeline = SimpleNamespace(trace=SimpleNamespace(base_ns=0), steps=[0])
    call = Spans(np.array([100]), np.array([200]))
    assert [at.line for at in places_of_calls(timeline, profile, call, np.array([9]))] == named


def test_the_watch_sees_such_kernels_and_blames_no_line():
    (finding,) = asked("metric", "run").findings
    assert (finding.kind, finding.where) == ("device_work", [])
    # The time for which a full queue held the host up does not show the device to be busy.
    assert 0.5 < finding.saving_us / truth_of("device-metric")["saving_us"] <= 1
    assert "at least" in finding.evidence


def test_a_sync_has_its_line_and_its_module():
    (finding,) = asked("syncs_in_the_model", "capture").findings
    assert (finding.kind, function_of(finding)) == ("host_sync", "Gate.forward")
    assert finding.summary.endswith("in the module * (Gate)")


@pytest.mark.parametrize(
    ("name", "cause", "words"),
    [
        ("host_slows", "host", "the host got slower"),
        ("device_slows", "device_speed", "the same work takes longer"),
        ("batches_grow", "device_work", "the device got more work"),
        ("metric_begins", "device_work", "the device got more work"),
    ],
)
def test_a_slowdown_is_the_hosts_or_more_work_or_a_slower_device(name, cause, words):
    report = asked(name, "run")
    finding, (change,) = report.findings[0], report.run.changes
    assert (finding.kind, change.cause) == ("slowdown", cause) and words in finding.summary
    assert bool(finding.where) == (cause == "host") and finding.saving_us == true_saving(name)


def test_a_capture_tells_of_a_slowed_device_and_names_new_work():
    assert asked("device_slows", "capture").findings[0].kind == "slowdown"
    (finding,) = asked("metric_begins", "capture").findings
    assert (finding.kind, function_of(finding)) == ("slowdown", "retrieval_score")


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", ["one_host_is_slow", "one_device_is_slow"])
def test_the_rank_at_fault_is_named(name, way):
    assert asked(name, way).findings[0].ranks == [1]


@pytest.mark.parametrize("name", [name for name in NAMES if name.startswith("device-")])
def test_attach_blames_nothing_and_says_how_to_find_out(name):
    report = attached(name)
    (said,) = answer(report)
    assert report.findings == [] and said.startswith("Inconclusive") and "a capture" in said


def test_attach_names_what_takes_the_hosts_time_with_no_saving():
    (suspect,) = attached("device-slow_loading").suspects
    assert (function_of(suspect), suspect.saving_us) == ("decode", None)


@pytest.mark.parametrize("name", ["never_waits", "reads_every_fifth_loss", "hidden_python"])
def test_a_run_that_did_not_time_its_device_blames_nothing(name):
    report = report_on(f"untimed-{name}")
    assert report.findings == [] and any("did not time the device" in n for n in report.notes)


@pytest.mark.parametrize("name", ["never_waits", "reads_every_fifth_loss"])
def test_a_healthy_job_is_told_what_bounds_it(name):
    capture, run = asked(name, "capture"), asked(name, "run")
    (said,) = answer(capture)
    assert "bound by the device" in said and "(Linear)" in said and "sim_mm_kernel" in said
    assert "bound by the device" in answer(run)[-1]
    # The passes take five products of 16 by 512 by 512, at a nanosecond a FLOP.
    for step_us in (run.run.median_us, *(step.duration_us for step in capture.ranks[0].steps[1:])):
        assert step_us == pytest.approx(42_000, rel=0.15)
    assert (
        sum(capture.ranks[0].steps[1].host_phases_us[p] for p in ("forward", "backward")) < 21_000
    )


def test_ranks_in_lockstep_have_one_step_time():
    times = [digest.mean_us() for digest in analyse(shared_data("traces/eight-h100")).ranks]
    assert max(times) / min(times) < 1.01


def kinds_with_a_kernel(tmp_path, launched_at, host_waits=True):
    events = [
        traces.step(0, 1000, 1000),
        traces.event("user_annotation", "forward", 1100, 50),
        traces.event("user_annotation", "backward", 1200, 50),
        traces.event("user_annotation", "Optimizer.step#SGD.step", 1400, 50),
        traces.event("cpu_op", "aten::norm", launched_at, 10),
        *traces.launch("norm", launched_at + 1, launched_at + 5, 450),
        *traces.launch("gemm", 1101, 1105, 190),
        *[traces.event("cuda_runtime", "cudaStreamSynchronize", 1520, 440)] * host_waits,
    ]
    return [f.kind for f in analyse(traces.write(tmp_path / "a.json", events)).findings]


def test_clipping_is_part_of_the_update(tmp_path):
    assert kinds_with_a_kernel(tmp_path, 1300) == []
    assert kinds_with_a_kernel(tmp_path, 1500) == ["device_work"]


def test_kernels_behind_a_busy_host_cost_nothing(tmp_path):
    assert kinds_with_a_kernel(tmp_path, 1500, host_waits=False) == []


@pytest.mark.parametrize(
    ("name", "tflops"),
    [
        ("NVIDIA H800", 989),
        ("NVIDIA H800 PCIe", 756),
        ("NVIDIA GH200 480GB", 989),
        ("Ascend910B", 354),
    ],
)
def test_the_peak_of_a_card(name, tflops):
    assert known_tflops(name) == tflops
