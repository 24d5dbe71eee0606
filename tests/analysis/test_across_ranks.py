"""Who waits for whom: on real traces, on real pipelines' timings, and on live gloo jobs."""

import re
import statistics

import pipelines
import pytest
import traces
from harness import TESTS, cli, shared_data
from rank_harness import forked_ranks, outcomes, until_ranks
from watch_harness import lines

from stepscope.analysis import analyse, compare

pytestmark = pytest.mark.flaky(reruns=1)


def test_eight_h100_wait_for_rank_1(browser, tmp_path):
    report = analyse(path := shared_data("traces/eight-h100"))
    first = report.findings[0]
    assert (first.kind, first.ranks) == ("straggler", [1]) and "not sure" in first.evidence
    waiting = sum(each.wait_us_per_step for each in report.collectives)
    assert waiting / sum(each.time_us_per_step for each in report.collectives) == pytest.approx(
        0.66, abs=0.04
    )
    # NVLink carries 450 GB/s each way.
    assert all(100e9 < each.bus_bytes_per_second < 450e9 for each in report.collectives)
    cli("report", path, "--html", tmp_path / "page.html")
    page = browser(tmp_path / "page.html")
    assert all(
        page.find_elements("css selector", f"#lanes .{lane}")
        for lane in ("backward", "compute", "transfer", "waiting")
    )


def test_diff_says_that_the_reduction_moved_into_backward():
    diff = compare(
        *(analyse(shared_data(f"traces/overlap-{side}")) for side in ("before", "after"))
    )
    assert any(note.startswith("reduce_scatter") and "in backward" in note for note in diff.notes)


@pytest.mark.parametrize(
    ("name", "kind", "ranks", "slowdown"),
    [
        ("slow-worker", "straggler", [0], 1.97),
        ("uneven-sequences", "moving_imbalance", [], 1.54),
        ("heavy-last-stage", "pipeline_stage", [6, 7], 1.18),
    ],
)
def test_real_pipelines_with_clocks_apart(tmp_path, name, kind, ranks, slowdown):
    pipelines.write(shared_data(f"pipelines/{name}.csv.gz"), tmp_path, clock_apart_us=30_000)
    report = analyse(tmp_path)
    first = report.findings[0]
    assert (first.kind, first.ranks) == (kind, ranks)
    assert report.step_us / (report.step_us - first.saving_us) == pytest.approx(slowdown, rel=0.1)


def test_a_slow_link_is_told_from_a_late_rank(tmp_path):
    for rank in range(4):
        pair, events = [rank // 2 * 2, rank // 2 * 2 + 1], []
        for step in range(4):
            at, moving = 1000 + 2000 * step, 900 if rank >= 2 else 100
            calls = [(pair, at + 1000, moving), ([0, 1, 2, 3], at + 1000 + moving, 990 - moving)]
            events += [traces.step(step, at, 2000), *traces.launch("gemm", at, at, 1000)]
            for members, start, length in calls:
                call, kernel = traces.launch(
                    "ncclDevKernel", at + 10 * len(members), start, length, 20
                )
                kernel["args"] |= {
                    "Collective name": "allreduce",
                    "Process Group Ranks": str(members),
                }
                kernel["args"] |= {"In msg nelems": 10**6 // len(members) ** 9, "dtype": "Float"}
                events += [call, kernel]
        traces.write(tmp_path / f"rank{rank}.json", events, rank)
    (link,) = analyse(tmp_path).findings
    assert (link.kind, link.ranks, link.saving_us) == (
        "slow_link",
        [2, 3],
        pytest.approx(800, rel=0.1),
    )


def mean_step_us(job, since, count):
    def walls():
        own = [line for line in lines(job, "steps") if line["rank"] == 0]
        rows = [
            row
            for line in own
            for row in zip(line["step"], line["wall_us"], line["profiled"], strict=True)
        ]
        found = [wall for step, wall, profiled in rows if step > since and not profiled]
        return len(found) >= count and found[:count]

    return statistics.median(job.until(walls))


@pytest.mark.parametrize(
    ("fault", "kind", "ranks", "words"),
    [
        ("slower", "straggler", [1], "same work slower"),
        ("more", "straggler", [1], "[192,32]"),
        ("logging", "straggler", [1], "log_metrics"),
        ("moving", "moving_imbalance", [], "take turns"),
        ("stage", "pipeline_stage", [2], "stage 2"),
        ("small", "small_collectives", [0, 1, 2], "reduce_each"),
    ],
)
@pytest.mark.flaky(reruns=4)  # The pipelined case often fails beside other tests.
def test_a_live_job_gains_what_was_predicted(launch, fault, kind, ranks, words):
    job = until_ranks(
        launch(command=forked_ranks(3, script=TESTS / "jobs/parallel.py", setup=fault)), 3
    )
    before_us = mean_step_us(job, 3, 20)
    if fault == "moving":
        assert "slowest changes" in cli("top", job.control, "--once").stdout
        assert analyse(job.control).findings[0].kind in (kind, "python_in_model")
    if fault == "stage":
        mean_step_us(job, 3, 35)
        assert not re.search("wait for rank [01]", cli("top", job.control, "--once").stdout)
    saved = outcomes(job, job.ask(active=10, record_shapes=True, sample_s=2), 3, ["saved"])
    (job.folder / "mended").touch()
    after_us = mean_step_us(job, job.statuses()[0]["step"] + 25, 15)
    # The sleep that stands for compute is itself a finding, and other tests share the cores.
    found = [
        f
        for f in analyse(saved[0]["trace"].rpartition("/")[0]).findings
        if f.kind not in ("python_in_model", "cpu_contention")
    ]
    assert (found[0].kind, found[0].ranks) == (kind, ranks), found
    assert words in found[0].summary + found[0].evidence, found
    assert cli("report", saved[0]["trace"].rpartition("/")[0], "--json").returncode == 0
    if fault != "small":
        assert found[0].saving_us == pytest.approx(before_us - after_us, rel=0.25)


def captured(launch, fault, steps):
    command = forked_ranks(3, script=TESTS / "jobs/parallel.py", setup=fault)
    job = until_ranks(launch(command=command), 3)
    saved = outcomes(job, job.ask(active=steps), 3, ["saved"])
    return analyse(saved[0]["trace"].rpartition("/")[0])


@pytest.mark.parametrize("fault", ["none", "prefetch", "any source"])
def test_a_balanced_job_waits_for_nothing(launch, fault):
    report = captured(launch, fault, 5)
    # With the cores taken by other tests, an all-reduce really is slow.
    found = {f.kind for f in report.findings if "mostly all_reduce" not in f.evidence}
    assert found <= {"python_in_model", "cpu_contention"}
    assert [c.calls_per_step for c in report.collectives if c.name == "all_reduce"] == [2]


def test_a_stall_that_only_one_rank_has_is_no_moving_imbalance(launch):
    found = {f.kind: f for f in captured(launch, "now and then", 10).findings}
    assert "moving_imbalance" not in found and found["straggler"].ranks == [1]
    assert found["straggler"].saving_us == pytest.approx(50_000, rel=0.35)
