"""`jobs`, and what `status` and Prometheus say of a job in trouble."""

import json
import math
import time

import pytest
from harness import cli
from stored_roles import status, store

from stepscope.analysis import analyse
from stepscope.fleet import jobs
from stepscope.protocol.identity import identify, known_as
from stepscope.store.status import Lineage
from stepscope.store.trouble import Crash


@pytest.fixture
def root(tmp_path):
    crash = Crash(time.time() - 5, "KeyError", "<b>label", [])
    alone = {"steps": 9, "kin": Lineage()}
    store(tmp_path / "a/control", status(2, "train", name="healthy", **alone))
    store(tmp_path / "b", status(3, "train", name="stuck", health="stalled", **alone))
    store(tmp_path / "a/control", status(4, "t", name="dead", state="exited", crash=crash, **alone))
    (tmp_path / "c/status").mkdir(parents=True)
    (tmp_path / "c/status/node-5.json").write_text("{")
    return tmp_path


def test_the_worst_come_first_and_an_unreadable_folder_is_one_row(root):
    done = cli("jobs", root, root / "missing", "--json", "--check", "--html", root / "jobs.html")
    rows = json.loads(done.stdout)["jobs"]
    assert done.returncode == 1 and [(row["name"], row["health"]) for row in rows] == [
        ("stuck", "stalled"),
        ("dead", "crashed"),
        ("c", "unreadable"),
        ("missing", "unreadable"),
        ("healthy", "training"),
    ]
    assert rows[1]["finding"]["kind"] == "crash"
    assert cli("jobs", root / "missing", "--check").returncode == 1
    assert "&lt;b&gt;label" in (root / "jobs.html").read_text()


def test_a_job_whose_analysis_fails_is_one_row(root, monkeypatch):
    analyse = jobs.FoundJob.analyse
    monkeypatch.setattr(
        jobs.FoundJob, "analyse", lambda j: 1 / 0 if j.name == "stuck" else analyse(j)
    )
    rows = {row.name: row for row in jobs.survey([root], math.inf)}
    assert "ZeroDivisionError" in rows["stuck"].problem and rows["dead"].finding.kind == "crash"


def test_hogwilds_trainers_are_one_job_with_two_of_them(launch):
    job = launch("""
        import multiprocessing
        trainers = [multiprocessing.get_context("fork").Process(target=loop) for _ in "ab"]
        [each.start() for each in trainers], [each.join() for each in trainers]
    """)
    job.until(lambda: [status["health"] for status in job.statuses()] == ["training"] * 2)
    (row,) = jobs.survey([job.control], 0)
    assert row.health == "training" and "loop (2 processes)" in cli("status", job.control).stdout


def test_a_trial_that_its_parent_ends_is_no_trouble(launch):
    job = launch("""
        import multiprocessing
        (trial := multiprocessing.get_context("fork").Process(target=loop)).start()
        while not os.path.exists("prune"):
            time.sleep(0.1)
        trial.terminate()
        time.sleep(999)
    """)
    job.until(job.statuses)
    (job.folder / "prune").touch()
    job.until(lambda: job.statuses()[0]["state"] == "dead")
    assert job.statuses()[0]["health"] == "ended"


@pytest.mark.long
def test_workers_that_the_job_has_outlived_leave_no_files_but_stay_in_its_report(launch):
    job = launch("""
        import multiprocessing
        def score():
            time.sleep(6)
        for _ in range(3):
            multiprocessing.get_context("fork").Process(target=score).start()
    """).started()
    job.until(lambda: sum(bool(s["kept_with"]) for s in job.statuses(starting=True)) == 3)
    workers = [each["pid"] for each in job.statuses(starting=True) if each["kept_with"]]
    job.until(lambda: not [p for pid in workers for p in job.control.glob(f"*/*-{pid}[.-]*")])
    assert "score" in [role.name for role in analyse(job.control).roles]


def test_status_keeps_a_crashed_job_beside_a_healthy_one_and_points_to_jobs(root):
    said = cli("status", root / "a/control").stdout
    assert "crashed" in said and "training" in said and "idle" not in said
    assert f"stepscope jobs {root}" in cli("status", root).stdout


def test_prometheus_has_a_hung_job_as_down(root):
    cli("top", root / "b", "--once", "--prometheus", root / "b.prom")
    lines = (root / "b.prom").read_text().splitlines()
    assert [line[-3:] for line in lines if line.startswith("stepscope_up")] == ["0.0"]
    assert [line[-3:] for line in lines if 'health="stalled"' in line] == ["1.0"]


def test_a_job_has_the_name_that_its_scheduler_gives_it(monkeypatch):
    monkeypatch.setattr("sys.argv", ["/job/pretrain.py"])
    slurm = {"SLURM_JOB_NAME": "llama", "SLURM_JOB_ID": "7"}
    assert identify(slurm).known_as == "pretrain (Slurm 7, llama)"
    pod = {"KUBERNETES_SERVICE_HOST": "a"}
    assert known_as("pretrain", pod, "llama-worker-3") == "pretrain (Kubernetes llama)"
