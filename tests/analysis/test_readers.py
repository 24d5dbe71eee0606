"""Each reader on a small file of our own, so that a clone with no sample data tests them all.

Kineto's traces and our own formats are in `recorded/evidence`. Nsight's export, CANN's logs and
tensor dumps are written by their own tests.
"""

import json
import sqlite3
import tarfile
from contextlib import closing

import pytest
from harness import TESTS

from stepscope.analysis import analyse
from stepscope.analysis.read import traces

OUTPUT = "ascend/rank0_ascend_pt/ASCEND_PROFILER_OUTPUT"
MATRIX_BYTES = 512 * 512 * 4
# Two steps of 10 ms. Each launches a kernel of 4 ms, and then an all_reduce of 2 ms.
DATABASE = """
CREATE TABLE STRING_IDS (id, value);
INSERT INTO STRING_IDS VALUES (1, 'ProfilerStep#1'), (2, 'ProfilerStep#2'), (3, 'aten::mm'),
    (4, 'MatMulV2'), (5, 'AI_CORE'), (6, 'hcom_allReduce__1_0_1'), (7, 'hcom_allReduce__1_1_1');
CREATE TABLE PYTORCH_API (name, globalTid, startNs, endNs, type, inputShapes, inputDtypes,
    sequenceNumber, fwdThreadId, connectionId);
INSERT INTO PYTORCH_API VALUES
    (1, 5, 10000000, 20000000, 50001, NULL, NULL, -1, 0, NULL),
    (3, 5, 10100000, 10200000, 50001, NULL, NULL, -1, 0, 1),
    (2, 5, 20000000, 30000000, 50001, NULL, NULL, -1, 0, NULL),
    (3, 5, 20100000, 20200000, 50001, NULL, NULL, -1, 0, 2);
CREATE TABLE CONNECTION_IDS (id, connectionId);
INSERT INTO CONNECTION_IDS VALUES (1, 11), (2, 12);
CREATE TABLE TASK (globalTaskId, taskType, streamId, startNs, endNs, connectionId);
INSERT INTO TASK VALUES (1, 5, 2, 11000000, 15000000, 11), (2, 5, 2, 21000000, 25000000, 12);
CREATE TABLE COMPUTE_TASK_INFO (globalTaskId, name, taskType, opType, inputShapes, outputShapes,
    inputFormats, outputFormats);
INSERT INTO COMPUTE_TASK_INFO VALUES (1, 4, 5, 4, NULL, NULL, NULL, NULL),
    (2, 4, 5, 4, NULL, NULL, NULL, NULL);
CREATE TABLE COMMUNICATION_OP (opName, groupName, startNs, endNs, connectionId);
INSERT INTO COMMUNICATION_OP VALUES (6, 1, 15000000, 17000000, 21), (7, 1, 25000000, 27000000, 22);
CREATE TABLE RANK_DEVICE_MAP (rankId);
INSERT INTO RANK_DEVICE_MAP VALUES (3);
"""
# One all_reduce of 2 ms, in which two packets of 4 MB take 0.5 ms from rank 0 to rank 1.
ANALYSIS_DATABASE = """
CREATE TABLE CommAnalyzerTime (hccl_op_name, group_name, step, start_timestamp, elapse_time,
    transit_time);
INSERT INTO CommAnalyzerTime VALUES ('hcom_allReduce__1_0_1', '9', 'step1', 15000, 2, 0.5);
CREATE TABLE CommAnalyzerBandwidth (hccl_op_name, group_name, step, transport_type, package_size,
    count, total_duration);
INSERT INTO CommAnalyzerBandwidth VALUES ('hcom_allReduce__1_0_1', '9', 'step1', 'HCCS', 4, 2, 0.5);
CREATE TABLE CommAnalyzerMatrix (hccl_op_name, group_name, src_rank, dst_rank, transport_type,
    transit_size, transit_time);
INSERT INTO CommAnalyzerMatrix VALUES ('allreduce-total', '9', 0, 1, 'HCCS', 8, 0.5);
"""
CALL = {
    "Communication Time Info": {
        "Start Timestamp(us)": 15000,
        "Elapse Time(ms)": 2,
        "Transit Time(ms)": 0.5,
    },
    "Communication Bandwidth Info": {
        "HCCS": {"Transit Size(MB)": 8, "Size Distribution": {"4": [2, 0.5]}}
    },
}
LINK = {"0-1": {"Transport Type": "HCCS", "Transit Size(MB)": 8, "Transit Time(ms)": 0.5}}


@pytest.fixture
def recorded(tmp_path):
    with tarfile.open(TESTS / "recorded/readers.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def write_database(path, script):
    with closing(sqlite3.connect(path)) as database:
        database.executescript(script)
    return path


@pytest.mark.parametrize("name", ["", "trace_view.json", "kernel_details.csv"])
def test_an_ascend_result_and_each_of_its_files(recorded, name):
    report = analyse(recorded / OUTPUT / name)
    assert report.problems == [] and report.ranks[0].device.kernels == 6
    assert [kernel.name for kernel in report.kernels] == ["aclnnMatmul"]


def test_an_ascend_results_steps_and_memory(recorded):
    (rank,) = analyse(recorded / "ascend").ranks
    assert [step.step for step in rank.steps] == [0, 1]
    assert rank.memory[0].peak_bytes == pytest.approx(3 * MATRIX_BYTES, rel=0.01)


def test_an_ascend_database(tmp_path):
    (rank,) = analyse(write_database(tmp_path / "ascend_pytorch_profiler_3.db", DATABASE)).ranks
    assert (rank.rank, [step.step for step in rank.steps]) == (3, [1, 2])
    assert (rank.device.compute_us, rank.device.communication_us) == (8000, 4000)


def test_ascends_step_totals(tmp_path):
    (output := tmp_path / OUTPUT).mkdir(parents=True)
    header = "Step,Computing,Communication(Not Overlapped),Bubble,Free"
    (output / "step_trace_time.csv").write_text(f"{header}\n1,6000,3000,0,1000\n")
    (rank,) = analyse(output).ranks
    assert (rank.device.compute_us, rank.device.communication_us) == (6000, 3000)


@pytest.mark.parametrize("form", ["json", "database"])
def test_hccls_analysis(recorded, form):
    output = recorded / OUTPUT
    if form == "database":
        write_database(output / "analysis.db", ANALYSIS_DATABASE)
    else:
        for name, entries in (
            ("communication", {"hcom_allReduce__1_0_1@9": CALL}),
            ("communication_matrix", {"allreduce-total@9": LINK}),
        ):
            (output / f"{name}.json").write_text(json.dumps({"step1": {"collective": entries}}))
    (trace,) = traces.read(output, lambda *_: None)
    (transfer,), (link,) = trace.ascend.transfers, trace.ascend.links
    assert (transfer.bytes, [(p.bytes, p.number) for p in transfer.packets]) == (8e6, [(4e6, 2)])
    assert (link.source, link.destination, link.bytes, link.transit_us) == (0, 1, 8e6, 500)


def test_an_allocator_snapshot(recorded):
    (snapshot,) = analyse(recorded / "snapshot.pickle").snapshots
    largest = snapshot.peak_by_stack[0]
    assert snapshot.peak_bytes == 3 * MATRIX_BYTES
    assert (largest.where[0].function, largest.bytes) == ("multiply", 2 * MATRIX_BYTES)


def test_flight_recorder_dumps(recorded):
    (hang,) = analyse(recorded / "flight").findings
    assert (hang.kind, hang.ranks) == ("hang", [1])
