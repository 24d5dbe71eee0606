"""What other tools have written: Nsight's export, Ascend's tables, and a trace with one gap."""

import csv
import json
import sqlite3
from contextlib import closing

import pipelines
import pytest
import traces
from harness import shared_data

from stepscope.analysis import analyse
from stepscope.errors import StepscopeError

ON_THE_DEVICE = "start, end, deviceId, streamId, correlationId, globalPid"
TABLES = {
    "StringIds": "id, value",
    "CUPTI_ACTIVITY_KIND_KERNEL": f"{ON_THE_DEVICE}, demangledName",
    "CUPTI_ACTIVITY_KIND_MEMCPY": f"{ON_THE_DEVICE}, copyKind, srcKind, dstKind",
    "CUPTI_ACTIVITY_KIND_RUNTIME": "start, end, globalTid, correlationId, nameId",
    "NVTX_EVENTS": "start, end, eventType, text, textId, globalTid",
}


def export(path, kernels_ms):
    """Each process has a device, and in each step waits for one kernel. Both count alike."""
    strings = [(1, "gemm"), (2, "cudaLaunchKernel_v7000"), (3, "cudaStreamSynchronize_v3020")]
    kernels, calls, ranges = [], [], []
    for device, length in enumerate(kernels_ms):
        pid = 1 << 48 | (100 + device) << 24
        for step in range(4):
            at, end = step * 10**7 - 500, step * 10**7 + length * 10**6
            kernels.append((at + 9000, end + 8500, device, 7, step, pid, 1))
            calls += [(at + 2000, at + 6000, pid | 5, step, 2), (at + 9000, end, pid | 5, 9, 3)]
            ranges += [(at, at + 10**7, 59, f"iteration {step}", None, pid | 5)]
            ranges += [(at + 1000, at + 7000, 59, f"aten::mm, op_id = {step}", None, pid | 5)]
    ranges.append((0, None, 34, "a mark", None, 5))
    with closing(sqlite3.connect(path)) as file, file:
        for (table, columns), rows in zip(
            TABLES.items(), (strings, kernels, [], calls, ranges), strict=True
        ):
            file.execute(f"CREATE TABLE {table} ({columns})")
            file.executemany(f"INSERT INTO {table} VALUES (?{', ?' * columns.count(',')})", rows)
    return path


def test_an_export_of_nsight_has_a_rank_for_each_process(tmp_path):
    export(tmp_path / "report.sqlite", (4, 8))
    with closing(sqlite3.connect(tmp_path / "mlflow.sqlite")) as other:
        other.execute("CREATE TABLE runs (name)")
    report = analyse(tmp_path)
    assert report.step_us == 10_000 and report.problems == []
    assert [(d.rank, len(d.steps), d.steps[1].device.compute_us) for d in report.ranks] == [
        (0, 4, 4000),
        (1, 4, 8000),
    ]
    assert {each.name: each.calls_per_step for each in report.operators}["aten::mm"] == 1
    assert report.ranks[0].device.median_launch_delay_us == 3


def test_a_report_of_nsight_itself_names_the_command_that_exports_it(tmp_path):
    (path := tmp_path / "report.nsys-rep").write_bytes(b"NVIDIA Tegra Profiler Report")
    with pytest.raises(StepscopeError, match="nsys export --type sqlite"):
        analyse(path)


def test_one_long_gap_is_named_with_the_hosts_call():
    (gap,) = analyse(shared_data("failing/one-long-gap.json")).findings
    assert gap.kind == "long_gap" and "hipMemcpyWithStream" in gap.summary
    assert gap.share == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize(("gaps", "mfu"), [({10}, 0.5), ({5, 10}, 0.25)])
def test_the_mfu_leaves_out_a_gap_only_if_it_came_once(tmp_path, gaps, mfu):
    events, at = [], 1000
    shapes = {"Input Dims": [[1000, 1000]] * 2, "Input type": ["c10::BFloat16"] * 2}
    for number in range(20):
        at += 20_000 // len(gaps) * (number in gaps)
        events += [traces.event("cpu_op", "aten::mm", at, 20, **shapes)]
        events += traces.launch("gemm", at + 1, at + 2, 998)
        at += 1000
    report = analyse(traces.write(tmp_path / "trace.json", events), peak_tflops=4)
    assert report.efficiency.mfu == pytest.approx(mfu, rel=0.01)


def totals(kernels, steps):
    yield "Step", "Computing", "Communication(Not Overlapped)", "Free", "Bubble"
    for step in steps:
        own = [row for row in kernels if row[0] == step["name"][13:]]
        computing = sum(float(row[4]) for row in own if row[1] == "MatMul")
        yield own[0][0], computing, step["dur"] - computing, 0, (step["dur"] - computing) * 0.9


def as_tables(name, folder, form="kernels"):
    """Leaves of each rank only the table of its kernels, which names no peer and no group."""
    pipelines.write(shared_data(f"pipelines/{name}.csv.gz"), folder)
    for path in folder.glob("rank*.json"):
        events = json.loads(path.read_bytes())["traceEvents"]
        steps = [e for e in events if e["name"].startswith("ProfilerStep#")]
        (output := folder / f"{path.stem}_ascend_pt/ASCEND_PROFILER_OUTPUT").mkdir(parents=True)
        rows = [("Step Id", "Name", "Accelerator Core", "Start Time(us)", "Duration(us)")]
        for kernel in (each for each in events if each.get("cat") == "kernel"):
            step = max((s for s in steps if s["ts"] <= kernel["ts"] + 1), key=lambda s: s["ts"])
            call = kernel["args"].get("Collective name", "").replace("recv", "receive").strip("_")
            call = "batchSendRecv" if form == "batches" and call in ("send", "receive") else call
            about = (f"hcom_{call}__1_2_3", "HCCL") if call else ("MatMul", "AI_CORE")
            rows.append((step["name"][13:], *about, f"{kernel['ts']:.3f}", f"{kernel['dur']:.3f}"))
        table = "step_trace_time.csv" if form == "totals" else "kernel_details.csv"
        with (output / table).open("w") as file:
            csv.writer(file).writerows(totals(rows, steps) if form == "totals" else rows)
        path.unlink()
    return analyse(folder)


@pytest.mark.parametrize("form", ["kernels", "batches", "totals"])
def test_tables_alone_show_a_heavy_pipeline_stage(tmp_path, form):
    found = as_tables("heavy-last-stage", tmp_path, form).findings[0]
    assert (found.kind, found.ranks) == ("pipeline_stage", [6, 7])
    # Its authors give the job's slowdown as 1.18.
    assert found.share == pytest.approx(1 - 1 / 1.18, rel=0.25)


@pytest.mark.parametrize("name", ["slow-worker", "uneven-sequences"])
@pytest.mark.thorough
def test_tables_alone_take_no_other_imbalance_for_a_stage(tmp_path, name):
    assert "pipeline_stage" not in [finding.kind for finding in as_tables(name, tmp_path).findings]
