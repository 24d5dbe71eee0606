"""Who waits for whom: on real traces, on real pipelines' timings, and on recorded gloo jobs."""

import re

import numpy as np
import pipelines
import pytest
import traces
from harness import cli, shared_data
from prometheus_client.parser import text_string_to_metric_families
from recordings import recording, report_on, truth_of

from stepscope.analysis import analyse, compare
from stepscope.analysis.metrics.stragglers import WatchedSteps


def test_eight_h100_wait_for_rank_1(browser, tmp_path):
    report = analyse(path := shared_data("traces/eight-h100"))
    first = report.findings[0]
    assert (first.kind, first.ranks) == ("straggler", [1]) and "not certain" in first.evidence
    (optimizer,) = [each for each in report.findings if each.kind == "unfused_optimizer"]
    assert "DistAdam" in optimizer.evidence and "fused=True" not in optimizer.remedy
    waiting = int(re.search(r"(\d+)% of the time in collectives", first.evidence)[1])
    waits, times = zip(
        *((c.wait_us_per_step, c.time_us_per_step) for c in report.collectives), strict=True
    )
    assert waiting == round(100 * sum(waits) / sum(times)) == pytest.approx(73, abs=4)
    # The traces also hold collectives that were launched before their first step.
    assert [each.calls_per_step for each in report.collectives] == [7, 7]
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
@pytest.mark.thorough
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
def test_a_job_gains_what_was_predicted(fault, kind, ranks, words):
    first, *others = report_on(f"ranks-{fault}/capture").findings
    assert (first.kind, first.ranks) == (kind, ranks) and words in first.summary + first.evidence
    assert first.saving_us == pytest.approx(truth_of(f"ranks-{fault}")["saving_us"], rel=0.3)
    # These jobs sleep in place of computing, and that is a true finding too.
    assert {finding.kind for finding in others} <= {"python_in_model"}


@pytest.mark.parametrize("fault", ["none", "prefetch", "any_source"])
def test_a_balanced_job_waits_for_nothing(fault):
    report = report_on(f"ranks-{fault}/capture")
    assert {finding.kind for finding in report.findings} == {"python_in_model"}
    assert [c.calls_per_step for c in report.collectives if c.name == "all_reduce"] == [2]


def test_a_rank_that_is_last_by_chance_is_cleared_by_the_step_log():
    report = report_on("ranks-unlucky/capture")
    (found,) = [each for each in report.findings if each.kind != "python_in_model"]
    assert (found.kind, found.ranks, report.straggler) == ("moving_imbalance", [], None)
    (in_the_run,) = [f for f in report_on("ranks-unlucky").findings if f.kind == found.kind]
    assert found.saving_us == pytest.approx(in_the_run.saving_us, rel=0.2)


@pytest.mark.parametrize(
    ("slow_steps", "in_the_window_us", "is_chance"),
    [(0, 50_000, True), (0, 400_000, False), (500, 50_000, False), (40, 50_000, False)],
)
def test_turns_excuse_no_rank_that_is_slower_or_far_later_than_they(
    slow_steps, in_the_window_us, is_chance
):
    work = np.random.default_rng(0).uniform(0, 90_000, (2, 500))
    work[1, 500 - slow_steps :] += 70_000
    by_step = [dict(enumerate(zip(work.max(axis=0), own, strict=True))) for own in work]
    steps = WatchedSteps({0: {}, 1: {}}, by_step, 500)
    assert steps.was_late_by_chance(1, in_the_window_us) == is_chance


def test_a_stall_that_only_one_rank_has_is_no_moving_imbalance():
    found = {f.kind: f for f in report_on("ranks-now_and_then/capture").findings}
    assert "moving_imbalance" not in found and found["user_code"].ranks == [1]
    assert found["user_code"].saving_us == pytest.approx(50_000, rel=0.35)


def test_a_pipeline_with_few_micro_batches_has_a_bubble(tmp_path):
    pipelines.write(shared_data("pipelines/heavy-last-stage.csv.gz"), tmp_path, clock_apart_us=0)
    stage, bubble = analyse(tmp_path).findings
    assert (stage.kind, bubble.kind) == ("pipeline_stage", "pipeline_bubble")


@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        ("ddp-data", ["straggler"]),
        ("ddp-forward", ["straggler"]),
        ("ddp-backward", ["straggler"]),
        ("ranks-slower", ["straggler"]),
        ("ranks-moving", ["moving_imbalance"]),
        ("ranks-unlucky", ["moving_imbalance"]),
        ("ranks-none", []),
    ],
)
def test_top_and_the_reports_on_the_run_and_on_its_capture_agree(name, kinds):
    of_the_run, of_the_capture = (
        [f for f in report_on(each).findings if f.kind in ("straggler", "moving_imbalance")]
        for each in (name, f"{name}/capture")
    )
    assert [f.kind for f in of_the_run] == [f.kind for f in of_the_capture] == kinds
    assert [f.ranks for f in of_the_run] == [f.ranks for f in of_the_capture]
    shown = cli("top", recording(name), "--once").stdout
    # Only the report has the samples, and so the place.
    assert re.findall(r"^(The .*): \d+% of the step", shown, re.M) == [
        f.summary.partition(", in ")[0] for f in of_the_run
    ]


@pytest.mark.parametrize(
    ("fault", "phase"), [("data", "data_loading"), ("forward", "forward"), ("backward", "backward")]
)
def test_the_stragglers_phase_is_named_and_exported(tmp_path, fault, phase):
    for found in (report_on(f"ddp-{fault}"), report_on(f"ddp-{fault}/capture")):
        assert (found.straggler.rank, found.straggler.phase) == (2, phase)
        assert found.straggler.phase_delay_us == pytest.approx(150_000, rel=0.3)
    cli("top", recording(f"ddp-{fault}"), "--once", "--prometheus", tmp_path / "job.prom")
    families = text_string_to_metric_families((tmp_path / "job.prom").read_text())
    (delay,) = next(f for f in families if f.name == "stepscope_straggler_delay_seconds").samples
    assert (delay.labels["rank"], delay.labels["phase"]) == ("2", phase) and delay.value > 0.1
