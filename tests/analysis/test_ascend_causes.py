"""The causes that Ascend's advisor knows, planted in copies of real results."""

import json
import shutil
import sqlite3
from contextlib import closing

import pytest
from ascend_faults import FAULTS, MODEL_LINE, Result, planted
from harness import shared_data

from stepscope.analysis import analyse
from stepscope.analysis.model.flops import kernel_flops
from stepscope.report.summary import summary

KINDS = {
    "device_throttled",
    "slow_kernel",
    "operator_compilation",
    "driver_calls",
    "debug_mode",
    "sync_batch_norm",
    "fusable_operators",
    "retransmission",
    "small_packets",
    "misaligned_packets",
    "bandwidth_contention",
}


@pytest.fixture
def real():
    return shared_data("ascend-results/text-level1/rank0_ascend_pt")


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_cause_is_the_only_new_one_and_has_its_saving(real, tmp_path, name):
    _, kind, saving_us = FAULTS[name]
    findings = analyse(planted(name, real, tmp_path / real.name)).findings
    assert findings[0].kind == kind and findings[0].saving_us == pytest.approx(saving_us, 0.25)
    assert not KINDS & {finding.kind for finding in findings[1:]}
    if name in ("compiled_operators", "sync_batch_norm", "rms_norm"):
        assert (findings[0].where[0].file, findings[0].where[0].line) == ("main.py", MODEL_LINE)


@pytest.mark.parametrize("name", ["text-level0", "text-level1", "db-level0", "db-level1"])
def test_what_costs_nothing_is_no_finding(name):
    """The advisor reports misaligned packets, slow vector kernels and a fusable run in these."""
    assert not KINDS & {f.kind for f in analyse(shared_data(f"ascend-results/{name}")).findings}


def test_a_lowered_clock_that_the_step_does_not_wait_for_is_a_note(real, tmp_path):
    result = Result(real, tmp_path / real.name)
    for event in result.events:
        event.get("args", {}).update({"MHz": 1300} if event["name"] == "AI Core Freq" else {})
    result.save()
    report = analyse(result.folder)
    assert "device_throttled" not in [finding.kind for finding in report.findings]
    assert any("lowered to 1300 MHz" in note for note in report.notes)


def test_an_operator_compiler_and_an_optimizer_in_a_real_trace():
    first, second, *_ = analyse(shared_data("ascend/trace_view.json")).findings
    assert first.kind == "operator_compilation" and "aten::conv2d" in first.evidence
    assert "torch_npu.optim.NpuFusedAdam " in second.remedy


def database_with(tmp_path, name, script):
    folder = tmp_path / "rank0_ascend_pt"
    source = shared_data("ascend-results/db-level1/rank0_ascend_pt")
    shutil.copytree(source, folder, copy_function=shutil.copyfile)
    (folder / "ASCEND_PROFILER_OUTPUT").chmod(0o755)
    with closing(sqlite3.connect(next(folder.glob(f"*/{name}*.db")))) as database:
        database.executescript(script)
    return analyse(folder)


@pytest.mark.parametrize("name", ["text-level1", "db-level1"])
def test_both_forms_give_lines_counters_links_and_the_mfu(name):
    report = analyse(shared_data(f"ascend-results/{name}"))
    # AlexNet takes 1.43 GFLOP an image forward, and twice that backward. The batch is 32.
    assert report.efficiency.flops_per_step == pytest.approx(32 * 3 * 1.43e9, 0.1)
    assert report.efficiency.peak_tflops == 354 and "counters" in report.efficiency.peak_source
    (sync,) = [finding for finding in report.findings if finding.kind == "host_sync"]
    assert (sync.where[0].file, sync.where[0].line) == ("main.py", 350)
    assert report.kernels[1].busiest_unit == "loads 99%"
    ascend = report.ranks[0].ascend
    assert ascend.clock_mhz == 1800 and [link.transport for link in ascend.links] == ["HCCS"] * 7


def test_a_database_tells_a_clock_and_packets(tmp_path):
    report = database_with(tmp_path / "a", "ascend", "UPDATE AICORE_FREQ SET freq = 800")
    assert "lowered to 800 MHz" in summary(report)
    script = """
        UPDATE CommAnalyzerBandwidth SET package_size = 0.004096 WHERE hccl_op_name LIKE '%_0_1';
        UPDATE CommAnalyzerTime SET transit_time = 80 WHERE hccl_op_name LIKE '%_0_1'"""
    assert database_with(tmp_path / "b", "analysis", script).findings[0].kind == "small_packets"


def test_a_database_of_an_unknown_release_gives_what_can_be_read(tmp_path):
    script = """ALTER TABLE OP_MEMORY RENAME COLUMN size TO bytes;
        UPDATE META_DATA SET value = '2' WHERE name = 'SCHEMA_VERSION_MAJOR'"""
    report = database_with(tmp_path, "ascend", script)
    assert report.ranks[0].device.kernels == 187
    assert "OP_MEMORY is not read whole" in summary(report) and "schema 2" in summary(report)


@pytest.mark.parametrize(
    "name",
    ["trace_view.json", "kernel_details.csv", "communication.json", "communication_matrix.json"],
)
def test_a_file_that_is_cut_short_is_named_and_the_rest_is_read(real, tmp_path, name):
    path = Result(real, tmp_path / real.name).output / name
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    report = analyse(tmp_path)
    assert report.ranks[0].device.kernels == 187 and any(name in note for note in report.notes)


def test_a_call_with_no_time_in_transit_has_that_of_its_packets(real, tmp_path):
    """CANN 8.3 writes them so."""
    result = Result(real, tmp_path / real.name)
    for call in result.collectives:
        call["Communication Time Info"]["Transit Time(ms)"] = 0
    result.save()
    assert analyse(tmp_path).collectives[0].transfer_us_per_step > 4000


@pytest.mark.parametrize(("slow_ms", "expected"), [(60, ["slow_link"]), (4.5, [])])
def test_a_slow_link_has_its_transport_and_the_ranks_of_the_job(real, tmp_path, slow_ms, expected):
    # The second is the number that a real result gives the group of that name.
    name, number = "group_name_5", 5862276114690318097
    for rank in (0, 1):
        source = real.with_name(f"rank{rank}_ascend_pt")
        result = Result(source, tmp_path / source.name)
        ranks = [rank, 8 + rank, 16 + rank]
        groups = {name: {"group_name": "dp", "group_rank": 0, "global_ranks": ranks}}
        metadata = {"parallel_group_info": groups, "ENV_VARIABLES": {"HCCL_DETERMINISTIC": "true"}}
        (result.folder / "profiler_metadata.json").write_text(json.dumps(metadata))
        links = {
            f"0-{peer}": {"Transport Type": "RDMA", "Transit Size(MB)": 96, "Transit Time(ms)": ms}
            for peer, ms in ((1, 4), (2, slow_ms if rank else 4))
        }
        matrix = {"step50": {"collective": {f"allreduce-total@{number}": links}}}
        (result.output / "communication_matrix.json").write_text(json.dumps(matrix))
    report = analyse(tmp_path)
    slow = [finding for finding in report.findings if finding.kind == "slow_link"]
    assert [finding.kind for finding in slow] == expected
    assert "dp over RDMA" in summary(report) and "HCCL_DETERMINISTIC=true" in summary(report)
    for finding in slow:
        assert finding.ranks == [1, 17] and finding.saving_us == pytest.approx(56_000)
        assert "RDMA link" in finding.summary


def test_a_rank_at_fault_has_its_place_in_the_groups(real, tmp_path):
    shutil.copytree(real.with_name("rank1_ascend_pt"), tmp_path / "rank1_ascend_pt")
    folder = planted("scalar_kernel", real, tmp_path / real.name)
    groups = {
        role: {"group_name": role, "global_ranks": [0, n]} for n, role in ((1, "tp"), (4, "pp"))
    }
    (folder / "profiler_metadata.json").write_text(json.dumps({"parallel_group_info": groups}))
    said = "Rank 0 is number 0 of 2 in its tensor group, 0 of 2 in its pipeline group."
    assert said in analyse(tmp_path).findings[0].evidence


@pytest.mark.parametrize(
    ("kernel", "flops"),
    [
        (("MatMulV3", "64,32;128,32", "64,128", "ND;ND", "ND"), 2 * 64 * 32 * 128),
        (("MatMulV2", "32,64;32,128", "64,128", "ND;ND", "ND"), 2 * 64 * 32 * 128),
        (("MatMul", "2,4,16,16;32,128", "64,128", "FRACTAL_NZ;ND", "ND"), 2 * 64 * 32 * 128),
        (("BatchMatMulV2", "5,64,32;32,128", "5,64,128", "ND;ND", "ND"), 10 * 64 * 32 * 128),
        (("GroupedMatmul", "32,64;64,128", "8,32,128", "ND;ND", "ND"), 2 * 64 * 32 * 128),
        (("FlashAttentionScore", "512,2,64;256,2,32", "2,4,512,8", "", ""), 8 * 512 * 256 * 64),
        (("FlashAttentionScore", "512,4,16;512,4,16", "512,4,8", "", ""), 0),
        (("MatMul", "N/A", "N/A", "N/A", "N/A"), 0),
    ],
)
def test_the_flops_of_a_kernel(kernel, flops):
    assert kernel_flops(*kernel) == flops


def test_a_rank_whose_collectives_are_missing_is_no_straggler(tmp_path):
    source = shared_data("ascend-results/db-level1")
    copy = shutil.copytree(source, tmp_path / "ranks", copy_function=shutil.copyfile)
    with closing(sqlite3.connect(next(copy.rglob("ascend_pytorch_profiler_0.db")))) as database:
        database.executescript("DROP TABLE COMMUNICATION_OP")
    assert analyse(copy).straggler is None


def test_the_metadata_gives_no_secret_away(real, tmp_path):
    folder = Result(real, tmp_path / "rank_ascend_pt").folder
    variables = {"HCCL_TOKEN": "hunter2", "HCCL_ALGO": "ring"}
    (folder / "profiler_metadata.json").write_text(json.dumps({"ENV_VARIABLES": variables}))
    assert analyse(folder).environment == variables | {"HCCL_TOKEN": "(hidden)"}
