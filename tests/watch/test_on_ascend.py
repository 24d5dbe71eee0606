"""The watch on the real torch_npu, over a stand-in for CANN. No NPU is used."""

import pytest
from harness import TESTS, long, write_config
from npu_harness import npu_release
from rank_harness import until_ranks
from watch_harness import column, lines

from stepscope.analysis import analyse
from stepscope.report.sections import answer
from stepscope.store import samples

RECORDER = {"TORCH_HCCL_TRACE_BUFFER_SIZE": 2000}
LOGS_AND_EVALUATES = """
import itertools, torch, torch_npu
from fake_cann import control
control.set_kernel_ns(5_000_000)
model, batch = torch.nn.Linear(8, 8).npu(), torch.ones(4, 8, device="npu")
optimizer = torch.optim.SGD(model.parameters(), 0.1)
def log(loss):
    return loss.item()
def evaluate():
    with torch.no_grad():
        outputs = [model(batch) for _ in range(30)]
    return outputs[-1].sum().item()
for step in itertools.count(1):
    (loss := model(batch).mean()).backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 10 == 5:
        log(loss)
    if step % 10 == 0:
        evaluate()
"""


def report_after(job, seconds):
    """Waits for that much time in steps."""
    job.until(lambda: sum(column(job, "wall_us")) > 1e6 * seconds)
    return analyse(job.control)


@pytest.mark.thorough
def test_a_starved_script_has_its_line_named_with_no_capture(on_npu):
    script = TESTS / "jobs/starved_on_an_npu.py"
    job = on_npu(command=[script]).started()
    # After each change in the machine's speed, the report needs some seconds of new samples.
    finding = job.until(lambda: report_after(job, 8).findings)[0]
    line = script.read_text().splitlines()[finding.where[0].line - 1]
    assert finding.kind == "data_loading" and "time.sleep" in line
    assert "device time is off" not in job.log


@pytest.mark.parametrize("config", [{"device_time": False}, long({})], ids=["untimed", "timed"])
@pytest.mark.thorough
def test_a_wait_for_the_device_that_sleeps_is_no_pause(on_npu, tmp_path, config):
    write_config(tmp_path / "control", config)
    report = report_after(on_npu(command=[TESTS / "jobs/bound_by_an_npu.py"]).started(), 8)
    assert report.findings == report.suspects == []
    assert {p.name for p in report.run.parts if p.seconds > 2} <= {"start-up", "training"}
    assert ("bound by the device" in answer(report)[-1]) == (not config)


@pytest.mark.long
def test_a_sync_that_no_traced_step_holds_is_a_wait_for_the_device(on_npu, tmp_path):
    (script := tmp_path / "script.py").write_text(LOGS_AND_EVALUATES)
    job = on_npu(command=[script]).started()
    start = 10 * (job.status()["step"] // 10 + 6) + 2
    result = job.capture(start_step=start, active=2, analyse=True, sample_s=3)
    stored = samples.read(result.with_name("rank0.samples"))
    assert "log" in {stored.job.frames[number].function for number in stored.syncs}
    # The evaluation's kernels are 30 of about 100, and the host waits for 35 more in it.
    for finding in analyse(result).findings:
        assert finding.where[0].function == "evaluate" and finding.share < 0.55


def test_a_graph_is_captured_unspoilt_and_its_replays_are_steps(on_npu):
    if npu_release() < (2, 5):
        pytest.skip("this torch_npu has no graphs")
    job = on_npu("optimizer = torch.optim.SGD(model.parameters(), 0.1); model.eval()").started()
    job.until(lambda: lines(job, "device_steps"))
    job.do("""
        graph = torch.npu.NPUGraph()
        with torch.npu.graph(graph):
            train_step(), time.sleep(1.5)
        train_step = graph.replay
    """)
    step = job.status()["step"]
    job.until(lambda: lines(job, "device_steps")[-1]["step"][-1] > step + 60)
    assert "stepscope:" not in job.output


def test_running_out_of_memory_is_told_with_its_line(on_npu):
    job = on_npu().started()
    job.do("def hoard(): torch.empty(1 << 40, dtype=torch.uint8, device='npu')")
    job.do("hoard()", wait=False)
    assert job.wait() == 1
    finding = analyse(job.control).findings[0]
    assert (finding.kind, finding.where[0].function) == ("out_of_memory", "hoard")


ONE_STOPS = """
def wait_for_a_lock():
    while not os.path.exists("go"):
        time.sleep(0.5)
def between_steps():
    torch.npu.synchronize()
    if step == 30 and rank == 1:
        wait_for_a_lock()
"""
IN_A_GRAPH = """
graph = torch.npu.NPUGraph()
with torch.npu.graph(graph):
    dist.all_reduce(batch)
"""


def hang_of(job):
    job.until(lambda: [status["health"] for status in job.statuses()] == ["stalled"] * 2)
    return analyse(job.control).findings[0]


@pytest.mark.thorough
def test_hccls_recorder_names_the_collective_that_a_rank_has_not_entered(on_npu):
    if npu_release() < (2, 5):
        pytest.skip("this torch_npu has no flight recorder")
    hang = hang_of(until_ranks(on_npu(ONE_STOPS, ranks=2, **RECORDER), 2))
    assert (hang.ranks, hang.where[0].function) == ([1], "wait_for_a_lock")
    assert "has not entered" in hang.summary


@pytest.mark.thorough
def test_hccls_collectives_get_their_names(on_npu):
    if npu_release() < (2, 5):
        pytest.skip("this torch_npu has no flight recorder")
    setup = """
        def between_steps():
            if step == 30:
                dist.broadcast(batch, 0) if rank else dist.all_reduce(batch)
            loss.item()
    """
    hang = hang_of(until_ranks(on_npu(setup, ranks=2, **RECORDER), 2))
    assert all(name in hang.summary + hang.evidence for name in ("broadcast", "all_reduce"))


@pytest.mark.parametrize(
    ("setup", "variables"),
    [
        ("", {"HCCL_ASYNC_ERROR_HANDLING": 0}),
        long("", {"TORCH_HCCL_BLOCKING_WAIT": 1, "HCCL_BLOCKING_WAIT": 1}),
        long(IN_A_GRAPH, {}),
    ],
    ids=["no watchdog", "blocking wait", "a graph"],
)
def test_a_pause_reads_no_event_that_hccl_has_freed(on_npu, tmp_path, setup, variables):
    if npu_release() < (2, 5):
        pytest.skip("this torch_npu has no flight recorder")
    job = until_ranks(on_npu(setup + ONE_STOPS, ranks=2, **RECORDER, **variables), 2)
    assert hang_of(job).ranks == [1]
    (tmp_path / "go").touch()
    job.until(lambda: all(status["step"] > 40 for status in job.statuses()))


@pytest.mark.long
def test_the_wait_for_data_is_seen_through_torch_npus_own_patch(on_npu):
    job = on_npu("""
        def slowly(rows):
            time.sleep(0.03)
            return rows
        loader = torch.utils.data.DataLoader(range(10**6), collate_fn=slowly)
        batches = iter(loader)
        def between_steps():
            next(iter(loader) if step > 100 else batches)
    """).started()
    for step in (40, 220):
        job.until(lambda step=step: job.status()["step"] > step and job.status()["recent"])
        assert 29_000 < job.status()["recent"]["median"]["data_us"] < 55_000
