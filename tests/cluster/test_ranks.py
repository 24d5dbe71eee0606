import json
import os
import signal
import time

import msgspec
import pytest
from doubles.daemons import BY_STEPS
from harness import Ranks, cli, load_trace, manifest_of, steps_in, write_config
from rank_harness import (
    aligned,
    forked_ranks,
    free_port,
    living,
    outcomes,
    roll_call,
    stop,
    torchrun,
    until_ranks,
)

from stepscope.protocol.identity import identify
from stepscope.report.status import status_text
from stepscope.store.files import daemon_folder
from stepscope.store.status import Status


@pytest.mark.parametrize(
    ("environ", "expected"),
    [
        ("RANK=3 WORLD_SIZE=16 LOCAL_WORLD_SIZE=4 TORCHELASTIC_RUN_ID=a", (3, 16, 4, "torchrun-a")),
        ("OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 PMIX_NAMESPACE=n", (1, 2, 2, "mpi-n")),
        (
            "SLURM_PROCID=9 SLURM_STEP_NUM_TASKS=12 SLURM_STEP_TASKS_PER_NODE=6(x2) "
            "SLURM_JOB_ID=7 SLURM_STEP_ID=0",
            (9, 12, 6, "slurm-7.0"),
        ),
        ("RANK=1 WORLD_SIZE=2 RAY_JOB_ID=0100", (1, 2, 2, "ray-0100")),
        ("SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_JOB_ID=7", (0, 1, 1, None)),
        ("RANK=-1 WORLD_SIZE=x", (0, 1, 1, None)),
    ],
)
def test_identity_from_launchers(environ, expected):
    found = identify(dict(pair.split("=") for pair in environ.split()))
    job = None if found.job == found.name else found.job
    assert (found.rank, found.world_size, found.local_size, job) == expected


@pytest.mark.long
def test_four_ranks_capture_the_same_steps(launch, tmp_path):
    write_config(tmp_path / "control", {"start_step": -1, "active": 2})
    job = until_ranks(launch(command=forked_ranks(4)), 4)
    job.until(lambda: len(job.traces()) == 4)
    assert [steps_in(trace) for trace in job.traces()] == [[1, 2]] * 4
    found = outcomes(job, job.ask(active=3), 4)
    folder = aligned(found, 3)
    assert [load_trace(o["trace"])["distributedInfo"]["rank"] for o in found] == [0, 1, 2, 3]
    assert roll_call(job, folder)["saved"] == "0-3"

    done = cli("capture", job.control, "--ranks", "1,3", "--json")
    traces = json.loads(done.stdout)["traces"]
    assert done.returncode == 0 and [manifest_of(trace)["rank"] for trace in traces] == [1, 3]
    roll = roll_call(job, aligned([{"trace": trace} for trace in traces], 3))
    assert (roll["saved"], roll["not_selected"], roll["missing"]) == ("1,3", "0,2", {})
    assert "ranks 0,2: last request: nothing is captured" in cli("status", job.control).stdout
    stop(job)


@pytest.mark.thorough
def test_two_nodes_with_separate_folders(launch, tmp_path):
    ranks = forked_ranks(4)
    for rank, environ in enumerate(ranks.environs):
        environ |= {
            "GROUP_RANK": str(rank // 2),
            "LOCAL_RANK": str(rank % 2),
            "LOCAL_WORLD_SIZE": "2",
        }
    first, second = (
        launch(command=Ranks(ranks, ranks.environs[n : n + 2]), folder=tmp_path / str(n))
        for n in (0, 2)
    )
    until_ranks(first, 4), until_ranks(second, 2)
    folder = aligned(outcomes(second, second.ask(active=2), 4), 2)
    assert [trace.name[:5] for trace in second.traces()] == ["rank2", "rank3"]
    assert roll_call(second, second.folder / folder.name)["saved"] == "0-3"

    # One file copied to every node is one request.
    first.ask(active=4), second.ask(active=4)
    first.until(lambda: len(first.traces()) == 4)
    time.sleep(4)
    assert len(first.traces()) == len(second.traces()) == 4
    stop(first, second)


@pytest.mark.long
def test_a_rank_killed_in_a_window_is_named_and_a_restart_is_a_new_run(launch):
    # A shared store would keep gloo's addresses from the last attempt.
    job = launch(
        command=torchrun(
            3,
            "--max-restarts=1",
            "--rdzv-id=mine",
            "--rdzv-backend=c10d",
            f"--rdzv-endpoint=127.0.0.1:{free_port()}",
            # Or torchrun may terminate a rank before gloo tells it that its peer is gone.
            setup="import signal; signal.signal(signal.SIGTERM, signal.SIG_IGN)",
        ),
        TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1,
    )
    request = until_ranks(job, 3).ask(active=10**6)
    outcomes(job, request, 3, ["opened"])
    victim = job.statuses()[1]
    os.kill(victim["pid"], signal.SIGKILL)
    saved = outcomes(job, request, 2)
    assert [outcome["flaw"] for outcome in saved] == ["partial: the job ended"] * 2
    roll = roll_call(job, job.traces()[0].parent)
    assert (roll["saved"], roll["missing"]) == ("0,2", {"dead": "1"})
    assert "Dead: rank 1" in cli("status", job.control, "--all").stdout

    job.until(lambda: [s["run"] != victim["run"] for s in living(job)] == [True] * 3)
    assert {status["job"] for status in job.statuses()} == {"torchrun-mine"}
    aligned(outcomes(job, job.ask(active=2), 3), 2)
    assert len(job.traces()) == 5
    stop(job)


def slurm_ranks(launch, tmp_path, job_id):
    """Ranks with no torch.distributed, kept in step by the clock."""
    due = f"{time.time() + 5} + step / 20"
    setup = f"pause = 0; between_steps = lambda: time.sleep(max(0, {due} - time.time()))"
    slurm = {"SLURM_JOB_ID": job_id, "SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 2}
    return [
        launch(
            setup,
            folder=tmp_path / f"{job_id}-{rank}",
            PROF_CONFIG_PATH=tmp_path / "control",
            SLURM_PROCID=rank,
            **slurm,
        )
        for rank in (0, 1)
    ]


@pytest.mark.long
def test_two_jobs_share_a_folder_and_outlive_a_dead_and_a_late_rank(launch, tmp_path):
    one, other = slurm_ranks(launch, tmp_path, 1), slurm_ranks(launch, tmp_path, 2)
    job, out = until_ranks(one[0], 4), str(tmp_path / "out")
    job.until(lambda: all(abs((s["step_time_s"] or 0) - 0.05) < 0.01 for s in job.statuses()))
    found = outcomes(job, job.ask(active=2, prof_dir=out), 4)
    assert aligned(found[:2], 2) != aligned(found[2:], 2)
    assert cli("status", job.control).stdout.count("(Slurm ") == 2

    for process in other:
        process.kill()
    one[1].do("theirs = torch.profiler.profile(); theirs.start()")
    request = job.ask(prof_dir=out)
    on_time = job.trace(request)
    one[1].do("theirs.stop()")
    assert manifest_of(one[1].trace(request))["late"]
    assert list(roll_call(job, on_time.parent)["late_or_partial"].values()) == ["1"]

    one[0].kill()  # It may be the one that has started their monitor.
    roll = roll_call(one[1], one[1].capture(prof_dir=out).parent)
    assert roll["missing"] == {"dead": "0"}


@pytest.mark.long
def test_ranks_that_each_hear_from_the_daemon_start_together(launch, daemons):
    daemon = daemons()
    job = launch(command=forked_ranks(4), PROF_CONFIG_PATH="", MSMONITOR_USE_DAEMON=1)
    job.control = daemon_folder()
    until_ranks(job, 4).until(lambda: all(s["step_time_s"] for s in job.statuses()))
    daemon.hand_to_all(BY_STEPS.format("t.json").replace("ROUNDUP=10", "ROUNDUP=1"))
    job.until(lambda: len(list(job.folder.glob("t_*.json"))) == 3)
    assert len({tuple(steps_in(trace)) for trace in job.folder.glob("t_*.json")}) == 1
    job.until(lambda: "3 of the 4 ranks" in job.log and "--process-limit 4" in job.log)
    stop(job)


def test_a_thousand_ranks_fit_on_a_screen_with_the_outliers_first(job):
    like = job.status() | {"world_size": 1000, "step_time_s": 0.5}
    statuses = [like | {"rank": rank} for rank in range(999)]
    statuses[700] |= {"state": "dead"}
    statuses[300] |= {"step_time_s": 0.9}
    lines = status_text(job.control, msgspec.convert(statuses, list[Status]), [], []).splitlines()
    assert len(lines) <= 24 and "Dead: rank 700; not seen: rank 999" in lines[0]
    assert [line.split()[0] for line in lines[2:4]] == ["700", "300"]


def test_a_resumed_job_shows_its_own_step_beside_ours(launch):
    job = launch("""
        weight = next(model.parameters())
        zeros = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
        optimizer.state[weight] = zeros | {"step": torch.tensor(5000.0)}
    """).started()
    manifest = manifest_of(job.capture())
    assert manifest["first_global_step"] == manifest["first_step"] + 5000
    assert job.status()["global_step"] == job.status()["step"] + 5000
    assert "(global 5" in cli("status", job.control).stdout
