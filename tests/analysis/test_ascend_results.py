"""Ascend's results, as torch_npu and msprof write them."""

import json

import pytest
from harness import shared_data

from stepscope.analysis import analyse

HOST = 3096504


@pytest.fixture
def events():
    result = shared_data("ascend-results/text-level1/rank0_ascend_pt")
    return json.loads((result / "ASCEND_PROFILER_OUTPUT/trace_view.json").read_text())


def report_on(events, tmp_path):
    (tmp_path / "trace_view.json").write_text(json.dumps(events))
    return analyse(tmp_path / "trace_view.json")


def mstx(events, name, like):
    """A range as msprof writes it: on the host, and on the stream, where it has no task type."""
    (hardware,) = [e["pid"] for e in events if e.get("args", {}).get("name") == "Ascend Hardware"]
    span = {"ph": "X", "name": name, "ts": like["ts"], "dur": like["dur"]}
    return [
        span | {"pid": 77, "tid": HOST, "args": {"event_type": "start/end", "domain": "default"}},
        span | {"pid": hardware, "tid": 2, "args": {"Physic Stream Id": 2, "Task Id": 1}},
    ]


def named(events, start):
    return next(e for e in events if e["name"].startswith(start) and e.get("cat") == "cpu_op")


@pytest.mark.parametrize("name", ["step 50", "ProfilerStep#50", "my range"])
def test_an_mstx_range_is_no_compute_and_no_second_step(events, tmp_path, name):
    plain = report_on(events, tmp_path)
    marked = report_on(events + mstx(events, name, named(events, "ProfilerStep#")), tmp_path)
    assert marked.ranks[0].device == plain.ranks[0].device
    assert marked.ranks[0].steps == plain.ranks[0].steps
    assert [f.kind for f in marked.findings] == [f.kind for f in plain.findings]


def test_a_light_window_has_its_steps_and_phases_from_mstx(events, tmp_path):
    full = report_on(events, tmp_path).ranks[0]
    optimizer = named(events, "Optimizer.step#")
    light = [e for e in events if e["pid"] != HOST and e.get("cat") != "async_npu"]
    light += mstx(events, "step 50", named(events, "ProfilerStep#"))
    light += mstx(events, optimizer["name"], optimizer)
    digest = report_on(light, tmp_path).ranks[0]
    (step,) = digest.steps
    assert (step.step, step.duration_us) == (50, full.steps[0].duration_us)
    assert digest.device.compute_us == full.device.compute_us
    # Its kernels are placed by when CANN got them, which is later than the operator's call.
    assert 0.5 < step.phases_us["optimizer"] / full.steps[0].phases_us["optimizer"] < 2
