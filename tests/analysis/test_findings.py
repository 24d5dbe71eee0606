"""Each finding on a job with that fault planted or on a real trace, and none on a healthy job."""

import json

import pytest
import traces
from harness import TESTS, cli, shared_data, write_config
from rank_harness import forked_ranks, outcomes, until_ranks

from stepscope.analysis import analyse

pytestmark = pytest.mark.flaky(reruns=1)

PLANTED = TESTS / "jobs/planted.py"


def kinds(report):
    """Other tests share the cores."""
    return [finding.kind for finding in report.findings if finding.kind != "cpu_contention"]


def report_on(launch, tmp_path, fault, ranks=1, steps=8, **config):
    request = write_config(
        tmp_path / "control", {"start_step": 4, "active": steps, "sample_s": 2} | config
    )
    command = [PLANTED, fault] if ranks == 1 else forked_ranks(ranks, script=PLANTED, setup=fault)
    job = until_ranks(launch(command=command, ROWS=1024 if ranks == 1 else 16), ranks)
    outcomes(job, request, ranks, ["saved"])
    job.kill()
    return analyse(tmp_path)


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        ("data", "data_loading"),
        ("gc", "garbage_collection"),
        ("compile", "recompilation"),
        ("optimizer", "unfused_optimizer"),
    ],
)
def test_a_planted_fault_comes_first(launch, tmp_path, fault, kind):
    report = report_on(launch, tmp_path, fault, steps=4)
    assert kinds(report)[:1] == [kind], report.findings
    assert 0.1 < report.findings[0].share <= 1


@pytest.mark.parametrize("detail", ["full", "light"])
def test_a_healthy_job_gets_no_alarm(launch, tmp_path, detail):
    report = report_on(launch, tmp_path, "none", detail=detail, analyse=True)
    assert kinds(report) == [] and report.problems == []
    assert report.phases_us["forward"] + report.phases_us["backward"] > 0.75 * report.step_us
    assert (
        min(report.phases_us[p] for p in ("data_loading", "forward", "backward", "optimizer")) > 0
    )

    # The rank's own digest is enough.
    (trace,) = tmp_path.glob("*/rank0.pt.trace.json")
    trace.unlink()
    assert analyse(trace.parent).ranks == report.ranks


@pytest.mark.parametrize(("fault", "phase"), [("data", "data_loading"), ("forward", "forward")])
def test_the_straggler_and_its_phase_are_named(launch, tmp_path, fault, phase):
    report = report_on(launch, tmp_path, fault, ranks=3)
    assert (report.straggler.rank, report.straggler.phase) == (2, phase)
    assert report.straggler.phase_delay_us == pytest.approx(150_000, rel=0.3)
    assert "straggler" in kinds(report)


def test_exposed_communication(launch, tmp_path):
    report = report_on(launch, tmp_path, "communication", ranks=2, steps=4)
    assert kinds(report)[0] == "exposed_communication"
    assert "all_reduce" in report.findings[0].evidence


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("kineto/two-ranks", {"exposed_communication", "launch_bound"}),
        (
            "ascend/trace_view.json",
            {"host_sync", "format_conversion", "ai_cpu", "unfused_optimizer"},
        ),
        ("kineto/nanoseconds", set()),
        ("kineto/h100-qwen", set()),
    ],
)
def test_real_traces(name, expected):
    assert set(kinds(analyse(shared_data(name)))) == expected


def test_data_loading_behind_a_busy_device_is_no_fault(tmp_path):
    fetch = traces.event("user_annotation", "enumerate(DataLoader)#x.__next__", 1100, 800)
    host = [traces.step(0, 1000, 1000), fetch]
    hidden = traces.write(tmp_path / "a.json", [*host, *traces.launch("gemm", 1001, 1010, 990)])
    exposed = traces.write(tmp_path / "b.json", [*host, *traces.launch("gemm", 1900, 1910, 90)])
    assert kinds(analyse(hidden)) == []
    assert analyse(exposed).findings[0].share == 0.8
    assert analyse(exposed).ranks[0].steps[0].device.idle_causes_us == {
        "data_loading": 800,
        "host_busy": 100,
        "queued": 10,
    }


def test_a_sync_is_charged_with_the_idle_time_after_it(tmp_path):
    events = [
        traces.step(0, 1000, 1000),
        *traces.launch("gemm", 1001, 1010, 490),
        traces.event("cpu_op", "aten::item", 1010, 500),
        traces.event("cuda_runtime", "cudaStreamSynchronize", 1011, 492),
        *traces.launch("gemm", 1800, 1805, 195),
    ]
    (finding,) = analyse(traces.write(tmp_path / "a.json", events)).findings
    assert (finding.kind, finding.share) == ("host_sync", 0.3) and "aten::item" in finding.evidence


def test_the_profilers_own_cost_is_told(launch):
    job = launch("import faults; pause = 0; between_steps = faults.busy").started()
    job.until(lambda: job.status()["step"] > 600, "a steady pace")
    trace = job.capture(active=5, with_stack=True, record_shapes=True)
    notes = json.loads(cli("report", trace, "--json").stdout)["notes"]
    assert "while profiled, against" in notes[0]
