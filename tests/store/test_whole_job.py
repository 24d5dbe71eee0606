"""Which processes are one job, and which job is another's relaunch."""

import time

from hypothesis import given
from hypothesis import strategies as st
from stored_roles import status

from stepscope.classify import whole_job
from stepscope.classify.health import listed
from stepscope.classify.whole_job import distinct_names, job_name
from stepscope.store.status import Lineage
from stepscope.store.trouble import Crash


@st.composite
def families(draw):
    """Trees of processes, in any order. Each names itself and its ancestors."""
    lineages = []
    for _ in range(draw(st.integers(1, 3))):
        family = [[len(lineages) + 2]]
        for _ in range(draw(st.integers(0, 24))):
            family.append([len(lineages) + len(family) + 2, *draw(st.sampled_from(family))])
        lineages += family
    return draw(st.permutations(lineages))


@given(families())
def test_a_job_is_all_that_descends_from_its_first_process(lineages):
    statuses = [
        status(
            pids[0], "a", steps=9 * (len(pids) == 1), kin=Lineage([f"node-{pid}" for pid in pids])
        )
        for pids in lineages
    ]
    whole_job.join(statuses)
    run_of = {each.pid: each.run for each in statuses}
    assert [each.whole_job for each in statuses] == [run_of[pids[-1]] for pids in lineages]


def test_the_relaunch_of_a_jobs_server_does_not_hide_the_job():
    def listed_beside(command):
        then = {"updated": time.time() - 60, "whole_job": "first"}
        dead = status(2, "train", steps=9, state="dead", health="killed", **then)
        server = status(3, "serve", state="exited", health="finished", **then)
        later = status(4, "serve", watched_from=time.time(), whole_job="second")
        dead.kin.command, server.kin.command, later.kin.command = "train", "serve", command
        return dead in listed([dead, server, later])

    assert listed_beside("serve") and not listed_beside("train")


def test_a_job_that_crashes_before_its_optimizer_is_not_taken_for_anothers_server():
    crash = Crash(time.time(), "KeyError", "", [])
    early = status(3, "b", state="exited", health="crashed", crash=crash, kin=Lineage(["node-3"]))
    whole_job.join([healthy := status(2, "a", steps=9, kin=Lineage(["node-2"])), early])
    assert early.whole_job != healthy.whole_job


def test_six_scripts_called_main_can_be_told_apart():
    long = ["--data", "/datasets/" + "a" * 60]
    launches = [("/a/gan", []), ("/a/vae", []), ("/b/vae", []), ("/a/gan", ["--lr", "3"])]
    launches += [("/a/gan", [*long, "--seed", seed]) for seed in "12"]
    jobs = [
        [status(2, "main", name="main", folder=folder, command=["main.py", *arguments])]
        for folder, arguments in launches
    ]
    assert job_name(jobs[3]) == "gan/main --lr 3"
    assert distinct_names(jobs) == [
        "gan/main",
        "vae/main@/a/vae",
        "vae/main@/b/vae",
        "gan/main --lr 3",
        "gan/main ... 1",
        "gan/main ... 2",
    ]
