"""CANN's plog files. The lines follow those in HCCL's manual and in public reports."""

import time

import pytest
from harness import cli

from stepscope.analysis import analyse

JOINS = (
    "[op_base.cc:1281] [7]Entry-HcclCommInitRootInfoConfigInner:ranks[{size}], rank[{rank}], "
    "rootinfo: host ip[10.0.0.1] port[60000] nicDeploy[1] identifier[{group}], deviceLogicId[2]"
)
FAILED = "[task_exception_handler.cc:908] [7][TaskExecStage][Timeout][Host]Task run failed, "
KERNEL = """[device_error_proc.cc:1409]7 ProcessStarsCoreErrorInfo:The error from device(chipId:2, \
dieId:0), serial number is 8, there is an aivec error exception, core id is 10
[device_error_proc.cc:1421]7 ProcessStarsCoreErrorInfo:The extend info: errcode:(0x800000, 0, 0) \
errorStr: The DDR address of the MTE instruction is out of range. fixp_error0 info: 0x600005e
[davinci_kernel_task.cc:1143]7 PrintErrorInfo:Aicore kernel execute failed, device_id=2, \
stream_id=2, task_id=9, fault kernel_name={}, program id=5"""
HEARTBEAT = (
    "[task_exception_handler.cc:610][7][TaskExecStage][HeartbeatAbnormal]Cluster Exception "
    "Location[IP/ID]:[10.0.0.9/1], Arrival Time:[Thu Oct 23 17:25:58 2025], "
    "Discoverer:[10.0.0.1/2], ExceptionType:[Stuck Occurred]"
)
GATHER = KERNEL.format(f"GatherV2_{'3f' * 16}_high_precision")
EARLIER = time.mktime((2026, 3, 1, 10, 0, 0, 0, 0, -1))


def time_out(rank, call="AllReduce", size=4, group="group_name_0"):
    return (
        f"{FAILED}base information is streamID:[2], taskID[21], tag[{call}_{group}], AlgType\n"
        f"{FAILED}groupRank information is group:[{group}], user define information[], "
        f"rankSize[{size}], rankId[{rank}].\n"
        f"{FAILED}opData information is deviceId[0], index[21], count[256], dataType[float32]."
    )


def log(folder, pid, part, text, at):
    path = folder / part / "plog" / f"plog-{pid}_{at:.0f}.log"
    path.parent.mkdir(parents=True, exist_ok=True)
    stamp = time.strftime("%Y-%m-%d-%H:%M:%S", time.localtime(at))
    head = f"[{'ERROR' if part == 'debug' else 'INFO'}] HCCL({pid},python3):{stamp}.597.044 "
    with path.open("a") as file:
        file.writelines(f"{head}{line}\n" for line in text.splitlines())


def launch_with(folder, errors, at=EARLIER, pids=100, without=()):
    """Two ranks on each node, whose processes have the same ids. Each error has its delay."""
    for rank in set(range(4)) - set(without):
        node, pid = folder / f"node{rank // 2}", pids + rank % 2
        log(node, pid, "run", JOINS.format(size=4, rank=rank, group="group_name_0"), at)
        log(node, pid, "debug", "[tbe.cc:4]7 Load:An optional library is missing.", at + 1)
        if rank in errors:
            log(node, pid, "debug", errors[rank][1], at + errors[rank][0])
    return analyse(folder)


WAITING = {rank: (2000 + rank, time_out(rank)) for rank in range(4)}


def test_a_kernel_that_fails_comes_before_the_time_outs_that_it_causes(tmp_path):
    (finding,) = launch_with(tmp_path, WAITING | {2: (160, GATHER)}).findings
    assert (finding.kind, finding.ranks) == ("device_error", [2])
    assert "the kernel GatherV2 failed (The DDR address" in finding.summary
    assert "ranks 0-1,3 only timed out" in finding.evidence.replace(", 3", ",3")


@pytest.mark.parametrize("has_a_log", [True, False])
def test_the_rank_that_did_not_time_out_is_the_one_that_never_came(tmp_path, has_a_log):
    errors = {rank: error for rank, error in WAITING.items() if rank != 3}
    (finding,) = launch_with(tmp_path, errors, without=[3] * (not has_a_log)).findings
    assert (finding.kind, finding.ranks) == ("hang", [3])


def test_the_rank_with_another_call_is_named(tmp_path):
    (finding,) = launch_with(tmp_path, WAITING | {1: (2001, time_out(1, "AllGather"))}).findings
    assert finding.ranks == [1] and "rank 1 called AllGather of 256 float32" in finding.summary


@pytest.mark.parametrize(
    "errors",
    [WAITING, {0: WAITING[0]}, WAITING | {1: (1990, KERNEL.format("aiv_all_reduce_float"))}],
)
def test_the_first_to_time_out_is_not_blamed(tmp_path, errors):
    (finding,) = launch_with(tmp_path, errors).findings
    assert finding.ranks == [] and "inconclusive" in finding.summary


def test_the_heartbeat_names_a_device_on_a_node_whose_logs_are_missing(tmp_path):
    errors = {0: (2000, f"{time_out(0)}\n{HEARTBEAT}")}
    (finding,) = launch_with(tmp_path, errors, without=[2, 3]).findings
    assert finding.summary.endswith("device 1 of 10.0.0.9 (Stuck)")


def test_an_earlier_launch_and_a_healthy_restart_are_told_apart(tmp_path):
    launch_with(tmp_path, {0: (60, GATHER)})
    launch_with(tmp_path, {3: (60, GATHER)}, EARLIER + 300, pids=200)
    report = launch_with(tmp_path, {}, EARLIER + 600, pids=300)
    assert report.findings[0].ranks == [3] and "3 launches" in report.notes[0]


def test_launches_whose_processes_have_the_same_ids_are_told_apart(tmp_path):
    launch_with(tmp_path, {0: (60, GATHER)})
    report = launch_with(tmp_path, {rank: WAITING[rank] for rank in range(3)}, EARLIER + 86_400)
    assert report.findings[0].ranks == [3] and "2 launches" in report.notes[0]


def test_a_rank_within_a_group_is_not_taken_for_that_of_the_job(tmp_path):
    for pid in range(4):
        group = f"group_name_{pid // 2}"
        log(tmp_path, pid, "run", JOINS.format(size=2, rank=pid % 2, group=group), EARLIER)
    log(tmp_path, 3, "debug", GATHER, EARLIER + 60)
    (finding,) = analyse(tmp_path).findings
    assert finding.ranks == [] and "process 3" in finding.summary


def test_no_rank_is_singled_out_of_those_that_fail_at_once(tmp_path):
    (finding,) = launch_with(tmp_path, dict.fromkeys(range(4), (60, GATHER))).findings
    assert finding.ranks == [0, 1, 2, 3] and "at once" in finding.summary


def test_errors_of_no_known_kind_are_no_finding(tmp_path):
    report = launch_with(tmp_path, {})
    assert report.findings == [] and "no device error" in report.notes[0]


def test_one_file_by_its_name(tmp_path):
    log(tmp_path, 55, "debug", GATHER, EARLIER)
    assert cli("report", next(tmp_path.rglob("*.log"))).stdout.startswith("It began on process 55")


@pytest.mark.thorough
def test_a_run_keeps_the_error_behind_a_crash_and_doctor_sees_its_recorder(on_npu, tmp_path):
    job = on_npu(ASCEND_PROCESS_LOG_PATH=tmp_path / "logs").started()
    log(tmp_path / "logs", job.process.pid, "debug", KERNEL.format("OfAnEarlierJob"), EARLIER)
    log(tmp_path / "logs", job.process.pid, "debug", GATHER, time.time())
    job.do("raise RuntimeError('ACL stream synchronize failed, error code:507035')", wait=False)
    assert job.wait() == 1
    job.statuses()
    finding = analyse(job.control).findings[0]
    assert finding.kind == "device_error" and "GatherV2" in finding.summary
    assert "507035" in finding.evidence
    assert "TORCH_HCCL_TRACE_BUFFER_SIZE=2000" in cli("doctor", job.control).stdout
