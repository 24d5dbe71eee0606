"""The verdict on a whole run: on real jobs that time themselves, and on a simulated month."""

import json
import shutil

import pytest
import simulated_run
from harness import TESTS, Job, cli, warm_parent
from rank_harness import forked_ranks, stop, until_ranks
from selenium.webdriver import ActionChains

from stepscope.analysis import analyse

pytestmark = pytest.mark.flaky(reruns=1)

NIGHT = TESTS / "jobs/night.py"


def finished(folder, *arguments):
    job = Job(folder, [NIGHT, *arguments], {}, warm_parent())
    assert job.wait() == 0 and job.output == ""
    return job


@pytest.fixture(scope="module", params=[0, 1], ids=["no workers", "a worker"])
def night(request, tmp_path_factory):
    job = finished(tmp_path_factory.mktemp("night"), "storage", request.param)
    job.workers = request.param
    return job


def parts_match_the_jobs_own_clock(job, run):
    truth = json.loads((job.folder / "truth.json").read_text())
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
    parts_match_the_jobs_own_clock(night, report.run)
    (change,) = report.run.changes
    assert (change.step, change.phase) == (pytest.approx(200, abs=4), "data_loading")
    first = report.findings[0]
    assert (first.kind, first.where[0].function) == ("slowdown", "Shards.__getitem__")
    assert cli("report", night.control).stdout.startswith("The run has taken")


def test_the_page_shows_the_stacks_of_a_span(night, browser, tmp_path):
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
    same = cli(
        "diff", night.control, "--steps", "10-60", "62-130", "--fail-above", "100%", "--strict"
    )
    assert same.returncode == 0 and "set apart" in same.stdout
    assert "no such steps" in cli("diff", night.control, "--steps", "1-9", "900-999").stderr


def test_status_top_and_the_report_agree(night):
    recent = json.loads(cli("status", night.control, "--json").stdout)["processes"][0]["recent"]
    pace = analyse(night.control).history.ranks[0].recent_us
    assert (recent["median"]["wall_us"], recent["p95_us"]) == pace
    for command in ("status", "top", "report"):
        assert all(f"{us / 1000:.1f} ms" in cli(command, night.control).stdout for us in pace)


def test_a_run_with_damaged_or_no_samples_still_has_its_change(night, tmp_path):
    control = shutil.copytree(night.control, tmp_path / "control")
    (log,) = control.glob("samples/*")
    lines = log.read_bytes().split(b"\n")
    log.write_bytes(b"\n".join([*lines[:2], lines[2][:50], *lines[3:]]))
    assert len(analyse(control).run.changes) == 1
    log.write_text("{}")
    report = analyse(control)
    assert len(report.run.changes) == 1 and "samples are left out" in report.notes[0]


def test_a_capture_leads_with_the_rollout_and_a_restart_shows_its_loss(launch, tmp_path):
    first = finished(tmp_path, "play")
    parts_match_the_jobs_own_clock(first, analyse(first.control).run)
    job = launch(command=[NIGHT, "play"]).started()
    job.until(lambda: job.status()["step"] > 20)
    capture = job.capture(active=2).parent
    assert job.wait() == 0
    report = analyse(capture)
    assert report.findings[0].where[0].function == "play" and "Training itself" in report.notes[0]
    (restart,) = report.run.restarts
    assert 0 < restart.lost_s < 60 and report.run.captures == [str(capture)]
    assert "A step is" in (shown := cli("diff", job.control).stdout) or "not changed" in shown


def test_the_rank_whose_function_grew_is_named(launch, tmp_path):
    setup = """
        pause = 0.02
        def upload():
            time.sleep(0.06 * (rank == 1 and step > 150))
        between_steps = upload
    """
    job = until_ranks(launch(command=forked_ranks(2, setup=setup)), 2)
    job.until(lambda: job.statuses()[0]["step"] > 240)
    stop(job)
    (change,) = [finding for finding in analyse(job.control).findings if finding.kind == "slowdown"]
    assert (change.ranks, change.where[0].function) == ([1], "upload")


def test_a_month_stays_small_and_keeps_its_slow_night(tmp_path):
    first_slow = simulated_run.write(tmp_path, 30, (11.9, 12.2), period_s=1200)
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
