"""The verdict on a whole run: on recorded jobs that time themselves, and on a simulated month."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import simulated_run
from harness import cli
from recordings import capture_of, recording, report_on, truth_of

from stepscope.analysis import analyse
from stepscope.analysis.read.step_log import StepTable
from stepscope.analysis.run import changes, slowdowns
from stepscope.store.run_log import SampleKind
from stepscope.store.samples import CpuUse, Frame, ThreadState
from stepscope.store.step_log import COLUMNS, are_typical


@pytest.fixture(params=["night", "night-worker"])
def night(request):
    name = request.param
    return SimpleNamespace(name=name, control=recording(name), workers=name != "night")


def parts_match_the_jobs_own_clock(name, run):
    truth = truth_of(name)
    parts = {part.name: part for part in run.parts}
    assert sum(part.seconds for part in run.parts) == pytest.approx(run.wall_s, abs=0.01)
    for name, seconds in truth["seconds"].items():
        assert parts[name].seconds / run.wall_s == pytest.approx(seconds / run.wall_s, abs=0.03)
        assert parts[name].count == pytest.approx(truth["counts"][name], abs=1)
    assert {name for name in parts if run.share(name) > 0.03} <= {
        "training",
        "start-up",
        *truth["seconds"],
    }


def test_pauses_and_a_change_of_pace_are_named(night):
    report = analyse(night.control)
    parts_match_the_jobs_own_clock(night.name, report.run)
    (change,) = report.run.changes
    assert (change.step, change.phase) == (pytest.approx(200, abs=4), "data_loading")
    first = report.findings[0]
    assert (first.kind, first.where[0].function) == ("slowdown", "Shards.__getitem__")
    assert cli("report", night.control).stdout.startswith("The run has taken")


def test_the_page_shows_the_stacks_of_a_span(night, browser, tmp_path):
    from selenium.webdriver import ActionChains

    cli("report", night.control, "--html", tmp_path / "page.html")
    page = browser(tmp_path / "page.html")
    chart = page.find_element("css selector", "#run svg")
    page.execute_script("arguments[0].scrollIntoView()", chart)
    (change,) = page.find_elements("css selector", "#run .change")

    # A worker is sampled only now and then, but the wait for it always.
    loading = "_BaseDataLoaderIter" if night.workers else "Shards"

    def share_of_loading(first_px, last_px):
        drag = ActionChains(page).move_to_element_with_offset(change, first_px, 0).click_and_hold()
        drag.move_to_element_with_offset(change, last_px, 0).release().perform()
        frames = page.find_elements("css selector", f"#span .frame[title^='{loading}']")
        return sum(frame.size["width"] for frame in frames[:1]) / chart.size["width"]

    assert share_of_loading(150, 400) > 0.25 > share_of_loading(-250, -170)


def test_ranges_of_a_run_are_compared_down_to_functions(night):
    done = cli(
        "diff", night.control, "--steps", "10-190", "210-390", "--fail-above", "5%", "--json"
    )
    functions = [c["name"] for c in json.loads(done.stdout)["changes"] if c["kind"] == "function"]
    assert done.returncode == 1 and functions[0].startswith("Shards.__getitem__")
    # Only the second range has an evaluation.
    same = cli("diff", night.control, "--steps", "10-60", "62-130", "--fail-above", "5%")
    assert same.returncode == 0 and "set apart" in same.stdout and "inconclusive" in same.stderr
    assert "no such steps" in cli("diff", night.control, "--steps", "1-9", "900-999").stderr


def test_status_top_and_the_report_agree(night):
    recent = json.loads(cli("status", night.control, "--json").stdout)["processes"][0]["recent"]
    pace = analyse(night.control).history.ranks[0].recent_us
    assert (recent["median"]["wall_us"], recent["p95_us"]) == pace
    for command in (["status"], ["top"], ["report", "--full"]):
        assert all(f"{us / 1000:.1f} ms" in cli(*command, night.control).stdout for us in pace)


def test_a_run_with_damaged_or_no_samples_still_has_its_change(night, tmp_path):
    control = shutil.copytree(night.control, tmp_path / "control")
    (log,) = control.glob("samples/*")
    lines = log.read_bytes().split(b"\n")
    log.write_bytes(b"\n".join([*lines[:2], lines[2][:50], *lines[3:]]))
    assert len(analyse(control).run.changes) == 1
    log.write_text("{}")
    report = analyse(control)
    assert len(report.run.changes) == 1 and "samples are left out" in report.notes[0]


def test_a_capture_leads_with_the_rollout_and_a_restart_shows_its_loss():
    parts_match_the_jobs_own_clock("rollout-restart", report_on("rollout-restart").run)
    report = report_on("rollout-restart/capture")
    assert report.findings[0].where[0].function == "play"
    (restart,) = report.run.restarts
    assert 0 < restart.lost_s < 60 and report.run.captures == [str(capture_of("rollout-restart"))]
    diff = cli("diff", recording("rollout-restart"), "--fail-above", "5%", "--json")
    assert (diff.returncode, json.loads(diff.stdout)["changes"]) == (0, [])


def test_the_rank_whose_function_grew_is_named_once():
    change, *others = report_on("ranks-slowdown").findings
    assert (change.kind, change.ranks, change.where[0].function) == ("slowdown", [1], "upload")
    assert all(f.kind != "straggler" and f.where[0].function != "upload" for f in others)


def test_a_hang_is_no_training():
    report = report_on("hang")
    assert report.run.share("stalled") > 0.6 and report.run.share("training") < 0.35
    assert [finding.share_of for finding in report.findings if finding.share_of == "run"] == []


def test_what_long_steps_add_is_no_training():
    report = report_on("long_steps")
    (hook,) = [finding for finding in report.findings if finding.kind == "hook"]
    assert (hook.share_of, hook.saving_us) == ("run", pytest.approx(10_000, rel=0.1))
    assert report.run.share(str(hook.where[0])) == pytest.approx(hook.share, abs=0.001)


def test_a_speed_up_is_a_note():
    report = report_on("speedup")
    assert [f.kind for f in report.findings] == ["user_code"] and len(report.run.changes) == 1
    assert any(note.startswith("Steps went from 4") for note in report.notes)


def changes_of(walls_ms, noise, **phases_ms):
    walls = 1000 * walls_ms * np.random.default_rng(0).lognormal(0, noise, len(walls_ms))
    columns = np.zeros((len(COLUMNS), len(walls)), int)
    columns[0], columns[1] = np.arange(len(walls)), walls
    for name, ms in phases_ms.items():
        columns[COLUMNS.index(f"{name}_us")] = walls * ms / walls_ms
    table = StepTable(columns, np.cumsum(walls) / 1e6)
    return changes.changes_in(changes.blocks_of(table, []), table)


@pytest.mark.parametrize("noise", [0.01, 0.08])
@pytest.mark.parametrize("count", [120, 600, 5000])
@pytest.mark.parametrize(
    ("shape", "gradual"),
    [
        (lambda x: 100 + 300 * x, [True]),
        (lambda x: 100 * 5**x, [True]),
        (lambda x: 100 + 500 * np.maximum(x - 0.4, 0), [True]),
        (lambda x: 100 + 100 * (x > 0.3) + 150 * (x > 0.7), [False, False]),
    ],
    ids=["linear", "exponential", "late", "two jumps"],
)
def test_one_drift_is_one_change(shape, gradual, count, noise):
    found = changes_of(shape(np.linspace(0, 1, count)), noise)
    assert [change.gradual_until_step is not None for change in found] == gradual


@pytest.mark.parametrize(
    ("forward", "backward", "seen", "is_the_machines"),
    [
        (1.4, 1.5, {}, True),
        (2.0, 1.0, {}, False),
        (2.5, 2.5, {}, False),
        (2.5, 2.5, {"lost_its_core": True}, True),
    ],
    ids=["alike", "one phase", "large", "no core"],
)
def test_a_swing_of_the_machine_is_no_regression(forward, backward, seen, is_the_machines):
    there, back = (np.repeat([20, 20 * by], [300, 300]) for by in (forward, backward))
    (change,) = changes_of(there + back, 0.03, forward=there, backward=back)
    assert slowdowns.TracedChange(change, [0], **seen).is_the_machines == is_the_machines


def test_a_recorded_drift_is_one_finding():
    (drift,) = [f for f in report_on("drift").findings if f.kind == "slowdown"]
    assert "little by little" in drift.summary


def test_a_month_stays_small_and_keeps_its_slow_night(tmp_path):
    first_slow = simulated_run.write(tmp_path, 30, (11.9, 12.2), period_s=3600)
    (log,) = tmp_path.glob("samples/*")
    assert len(log.read_bytes().splitlines()) <= 602
    report = analyse(tmp_path)
    run, (slower, faster) = report.run, report.run.changes
    assert run.wall_s == pytest.approx(30 * 86_400, abs=60)
    assert run.share("evaluate") == pytest.approx(0.1, abs=0.005)
    assert [part.count for part in run.parts if part.name == "evaluate"] == [30 * 1440]
    assert slower.step == first_slow and faster.time - slower.time == pytest.approx(
        0.3 * 86_400, rel=0.1
    )
    assert slower.where[0].function == "Shards.__getitem__"


def test_a_pause_is_put_down_to_the_rank_that_makes_it():
    _, pause, *_ = report_on("ranks-now_and_then").findings
    assert (pause.ranks, pause.where[0].function) == ([1], "data_parallel")


def test_the_last_median_never_rests_on_a_step_or_two():
    assert sum(are_typical([0] + [1] * 39)) == 40
    assert sum(are_typical([0] * 30 + [1] * 10)) == 30


@pytest.mark.parametrize("is_a_metric", [False, True])
def test_an_evaluation_is_a_finding_if_a_metric_takes_its_time(tmp_path, is_a_metric):
    loop = Frame(
        "Trainer.evaluate", "/site-packages/transformers/trainer.py", 1, "transformers.trainer"
    )
    evaluates, metric = (*simulated_run.LOOP, loop), Frame("bleu", "/job/train.py", 5, "__main__")
    stack = (*evaluates, metric) if is_a_metric else simulated_run.in_the_model(evaluates, 0)

    def fill(period, file, is_late):
        period.long_steps, period.long_us = 1, 15 * 10**6
        period.samples.append(
            (
                file.tree.node(stack),
                int(SampleKind.LONG_STEP),
                int(ThreadState.PYTHON),
                period.long_us,
            )
        )

    report = analyse(simulated_run.stored_run(tmp_path, fill))
    assert [f.where[0].function for f in report.findings] == ["bleu"] * is_a_metric
    assert report.run.share("training") < 0.85


def test_a_little_more_load_does_not_excuse_steps_that_take_eight_times_as_long(tmp_path):
    def fill(period, file, is_late):
        period.cpu = CpuUse(50, 50, 10 * is_late, None, None)
        if is_late:
            waits = (
                file.tree.node(simulated_run.FETCH),
                int(SampleKind.ORDINARY_STEP),
                int(ThreadState.BLOCKED),
            )
            period.samples = [(*each[:3], each[3] // 8) for each in period.samples]
            period.samples.append((*waits, 52_500_000))

    first = analyse(simulated_run.stored_run(tmp_path, fill, late_us=800_000)).findings[0]
    assert (first.kind, first.claim) == ("slowdown", "regression")
