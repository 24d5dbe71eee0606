"""`attach`, with the real py-spy, on jobs that nobody armed."""

import json
import os
import re
import subprocess
import sys

import pytest
from harness import TESTS, cli, steps_in, wait_for

from stepscope.attach.tree import what_to_change
from stepscope.store import samples

JOB = TESTS / "jobs/unarmed.py"


@pytest.fixture
def unarmed(launch):
    def start(fault, ranks=1, **options):
        launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
        job = launch(command=[*launcher * (ranks > 1), JOB, fault], PROF_CONFIG_PATH="", **options)
        job.until(lambda: len(list(job.folder.glob("ready*"))) == ranks, timeout=120)
        return job

    return start


def attach(job, *options):
    done = cli("attach", job.process.pid, "--seconds", 3, "--json", *options, cwd=job.folder)
    if "may not be read" in done.stderr:
        pytest.skip("this user may not read another process's memory")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_it_samples_the_job_and_the_job_ends_well(unarmed, browser):
    job = unarmed("metric")
    report = attach(job, "--out", "seen", "--html", "page.html")
    (process,) = report["processes"]
    assert report["about"] == "samples" and process["pid"] == job.process.pid
    assert "spin" in {
        f.function for f in samples.read(job.folder / "seen/rank0.samples").job.frames
    }
    assert json.loads(cli("report", job.folder / "seen", "--json").stdout) == report
    assert browser(job.folder / "page.html").find_elements("css selector", "#samples .frame")
    (job.folder / "stop").touch()
    assert job.wait() == 0


@pytest.mark.long
def test_below_a_launcher_it_finds_the_ranks_and_their_workers(unarmed):
    report = attach(job := unarmed("data", 2), "--out", "seen")
    assert [process["rank"] for process in report["processes"]] == [0, 1]
    (worker,) = samples.read(job.folder / "seen/rank1.samples").workers
    assert "Tokens.__getitem__" in {frame.function for frame in worker.frames}


def test_what_is_no_job_is_named(tmp_path):
    with subprocess.Popen(["sleep", "60"]) as sleeper:
        done = cli("attach", sleeper.pid, "--seconds", 1, cwd=tmp_path)
        sleeper.kill()
    assert done.returncode == 1 and re.search("No python process|may not be read", done.stderr)
    assert f"no process {sleeper.pid} runs here" in cli("attach", sleeper.pid, cwd=tmp_path).stderr
    assert list(tmp_path.iterdir()) == []


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_another_users_job_is_refused_with_the_remedy(unarmed, tmp_path):
    code = (
        "import os, sys, stepscope.cli.attach; os.setuid(65534); "
        "sys.exit(stepscope.cli.main(sys.argv[1:]))"
    )
    command = [sys.executable, "-c", code, "attach", str(unarmed("none").process.pid)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1 and "belongs to user 0" in done.stderr and "sudo" in done.stderr


@pytest.mark.parametrize(
    ("user", "scope", "remedy"),
    [(7, 1, "ptrace_scope=0"), (0, 3, "reboot"), (0, 1, "--cap-add SYS_PTRACE")],
)
def test_each_obstacle_has_its_remedy(user, scope, remedy):
    assert remedy in what_to_change(user, 7, scope)


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="this Python can be armed")
def test_an_older_python_is_not_armed(unarmed):
    job = unarmed("none")
    done = cli("attach", job.process.pid, "--arm", job.control)
    assert done.returncode == 1 and re.search("only 3.14 and later|may not be read", done.stderr)
    assert not job.control.exists()


@pytest.mark.skipif(sys.version_info < (3, 14), reason="needs sys.remote_exec, of Python 3.14")
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_running_job_is_armed_with_its_optimizer_and_workers(unarmed, tmp_path, ranks):
    plain = unarmed("none", ranks, folder=tmp_path / "plain")
    job = unarmed("data", ranks, folder=tmp_path / "armed", cold=True)
    for _ in range(2):
        assert cli("attach", job.process.pid, "--arm", job.control).returncode == 0
    done = cli("capture", job.control, "--steps", 4)
    traces = done.stdout.split("\n\n")[0].splitlines()
    assert done.returncode == 0 and [len(steps_in(trace)) for trace in traces] == [4] * ranks
    assert "waits for data from Tokens.__getitem__" in done.stdout
    losses = (job.folder / "losses0").read_text().splitlines()[:-1]
    wait_for(lambda: len((plain.folder / "losses0").read_text().split()) > len(losses))
    assert (plain.folder / "losses0").read_text().split()[: len(losses)] == losses
