"""Real jobs with several roles, on multiprocessing and on Ray."""

import json
import os
import signal
import time
from collections import Counter
from importlib.util import find_spec

import pytest
from harness import TESTS, TRAIN, cli, load_trace, long, steps_in, wait_for

from stepscope.analysis import analyse

ROLES = {
    "fork": {"trainer": 1, "reward": 1, "rollout": 3, "rl_processes": 1},
    "ray": {"Trainer": 2, "Rollout": 2, "score": 1, "driver": 1},
}
ROLES["spawn"] = ROLES["fork"]
ON_RAY = pytest.param(
    "ray", marks=[pytest.mark.slow, pytest.mark.skipif(not find_spec("ray"), reason="needs ray")]
)
LAUNCHERS = pytest.mark.parametrize("how", [long("fork"), ON_RAY])


def running(launch, how, fault="none", steps=5):
    script = TESTS / ("jobs/rl_ray.py" if how == "ray" else "jobs/rl_processes.py")
    job = launch(command=[script, how], cold=True, FAULT=fault)
    job.until(lambda: any(status["step"] >= steps for status in job.statuses()))
    return job


def of_the_role(job, role):
    return [s for s in job.statuses(starting=True) if s["role"].lower() == role]


def first_finding(job, kind):
    def found():
        return next((f for f in analyse(job.control).findings[:1] if f.kind == kind), None)

    return wait_for(found, f"a first finding of the kind {kind}", timeout=30)


@pytest.mark.parametrize("how", [long("fork"), long("spawn"), ON_RAY])
def test_a_healthy_job_has_all_its_roles_and_no_culprit(launch, how):
    job = running(launch, how, steps=40)
    listed = json.loads(cli("status", job.control, "--json").stdout)["processes"]
    assert Counter(each["role"] for each in listed) == ROLES[how]
    assert all(role in cli("top", job.control).stdout for role in ROLES[how])
    (job.folder / "stop").touch()
    assert job.wait() == 0 and "stepscope:" not in job.output
    time.sleep(2)
    report = analyse(job.control)
    assert {each.name: each.processes for each in report.roles} == ROLES[how]
    assert not {"straggler", "moving_imbalance", "killed", "crash", "hang"} & {
        finding.kind for finding in report.findings
    }
    assert report.roles[0].working_s > report.roles[0].waiting_s


@LAUNCHERS
@pytest.mark.parametrize(
    ("fault", "kind", "function"),
    [
        ("slow_worker", "straggler", "call_tool"),
        ("tail", "moving_imbalance", "decode"),
        ("generation", "user_code", "decode"),
        ("reward", "user_code", "call_tool"),
    ],
)
def test_the_wait_is_followed_to_its_source(launch, how, fault, kind, function):
    found = analyse(running(launch, how, fault, steps=25).control).findings[0]
    assert found.kind == kind
    assert found.where[0].function == function and "less often" not in found.remedy
    assert ("rollout" in found.summary.lower()) == (fault != "reward")


@LAUNCHERS
def test_a_worker_that_is_killed_is_the_culprit(launch, how):
    job = running(launch, how)
    os.kill(pid := of_the_role(job, "rollout")[-1]["pid"], signal.SIGKILL)
    time.sleep(8)
    assert f"process {pid} " in first_finding(job, "killed").summary


@LAUNCHERS
@pytest.mark.parametrize(
    ("fault", "function"), [("hang", "wait_for_a_sandbox"), ("crash", "roll_out")]
)
def test_a_worker_that_hangs_or_crashes_is_the_culprit(launch, how, fault, function):
    job = running(launch, how, fault, steps=15)
    (job.folder / "trouble").touch()
    time.sleep(8)
    assert first_finding(job, fault).where[0].function == function
    assert [finding.kind for finding in analyse(job.control).findings].count(fault) == 1


@LAUNCHERS
def test_a_capture_takes_all_roles_or_one(launch, how):
    job = running(launch, how)
    everyone = json.loads(cli("capture", job.control, "--json").stdout)
    assert {role: len(paths) for role, paths in everyone["roles"].items()} == ROLES[how]
    assert len(steps_in(everyone["traces"][0])) == 3 and not everyone["problems"]
    role = next(role for role in ROLES[how] if role.lower() == "rollout")
    one = json.loads(cli("capture", job.control, "--role", role, "--seconds", 2, "--json").stdout)
    assert len(set(one["traces"])) == ROLES[how][role] and list(one["roles"]) == [role]
    assert all(load_trace(trace)["traceEvents"] for trace in one["traces"])
    assert role in cli("capture", job.control, "--role", "nobody").stderr


@pytest.mark.long
def test_programs_that_are_launched_apart_are_one_job_by_their_roles(launch, tmp_path):
    (server := tmp_path / "server.py").write_text("import time\nwhile True: time.sleep(1)")
    job = launch(STEPSCOPE_ROLE="learner").started()
    shared = {"PROF_CONFIG_PATH": job.control, "STEPSCOPE_ROLE": "grader"}
    launch(command=[server], folder=tmp_path / "grader", cold=True, **shared)
    (grader,) = job.until(lambda: of_the_role(job, "grader"))
    assert grader["whole_job"] == job.status()["run"] and grader["health"] == "serving"


@pytest.mark.long
def test_vllms_processes_have_their_own_names_and_no_rank_of_their_parents(launch, tmp_path):
    """As vLLM starts an engine: a static method, in a process that gives itself a title."""
    (package := tmp_path / "site-packages/vllm").mkdir(parents=True)
    (package / "__init__.py").write_text(
        "import multiprocessing, time, setproctitle\n"
        "class EngineCoreProc:\n"
        "    @staticmethod\n"
        "    def run_engine_core():\n"
        "        setproctitle.setproctitle('VLLM::EngineCore_DP0'), time.sleep(600)\n"
        "def start(): multiprocessing.get_context('spawn').Process(\n"
        "    target=EngineCoreProc.run_engine_core, name='EngineCore_DP0', daemon=True).start()"
    )
    (script := tmp_path / "main.py").write_text(
        "if __name__ == '__main__':\n"
        f" import runpy, vllm; vllm.start(); runpy.run_path({str(TRAIN)!r})"
    )
    job = launch(command=[script], cold=True, PYTHONPATH=package.parent, RANK=3).started()
    (engine,) = job.until(lambda: of_the_role(job, "enginecore"))
    assert (engine["rank"], job.status()["rank"]) == (0, 3)


@pytest.mark.long
def test_launchers_loaders_and_brief_children_stay_out_of_the_way(launch):
    job = launch(
        """
        import multiprocessing
        def between_steps():
            (child := multiprocessing.Process(target=time.sleep, args=(0.3,))).start()
            child.join()
        manager = multiprocessing.Manager()
        batches = iter(torch.utils.data.DataLoader(range(9), num_workers=1))
        """
    ).started()
    time.sleep(5)
    assert [each["pid"] for each in job.statuses(starting=True)] == [job.process.pid]


@pytest.mark.long
def test_workers_that_are_forked_after_the_optimizer_do_not_pass_for_trainers(launch):
    """One of them runs backward for a while, as for saliency maps, and then sleeps."""
    job = launch(
        """
        import multiprocessing
        def explain():
            own = torch.nn.Linear(1, 1)
            for _ in range(12): own(torch.ones(1)).backward()
            time.sleep(600)
        from concurrent.futures import ProcessPoolExecutor
        (pool := ProcessPoolExecutor(3)).submit(int)
        multiprocessing.Process(target=explain, daemon=True).start()
        """
    ).started()
    time.sleep(14)
    healths = Counter(status["health"] for status in job.statuses(starting=True))
    assert healths == {"training": 1, "serving": 4}
    assert analyse(job.control).run.name == job.status()["run"]


@pytest.mark.long
def test_a_pool_that_gets_through_its_tasks_is_no_hang_but_a_deadlock_is(launch):
    job = launch(
        """
        import multiprocessing
        def grade(deadlocks):
            time.sleep(0.03)
            if deadlocks:
                (lock := multiprocessing.Lock()).acquire()
                lock.acquire()
        pool = multiprocessing.Pool(2)
        """
    ).started()
    job.do("pool.map(grade, [0] * 600, 1); open('graded', 'w')", wait=False)
    time.sleep(8)
    assert job.status()["health"] == "training"
    job.until((job.folder / "graded").exists)
    job.do("pool.map(grade, [1])", wait=False)
    time.sleep(25)
    assert first_finding(job, "hang").where[0].function == "grade"


@pytest.mark.long
@pytest.mark.parametrize(
    ("handler", "said"),
    [("threaded", "server (process {pid} on"), ("awaiting", "inconclusive")],
)
def test_a_request_that_is_stuck_in_a_server_never_blames_the_trainer(launch, handler, said):
    job = launch(
        f"""
        import asyncio, multiprocessing, os, threading, time
        def answer(pipe):
            if os.path.exists("trouble"):
                threading.Event().wait()
            time.sleep(0.2)
            pipe.send(None)
        def threaded(pipe):
            threading.Thread(target=lambda: answer(pipe)).start()
        def awaiting(pipe):
            os.path.exists("trouble") or answer(pipe)
        def server(pipe):
            while pipe.recv(): {handler}(pipe)
        ours, theirs = multiprocessing.Pipe()
        multiprocessing.Process(target=server, args=(theirs,), daemon=True).start()
        def between_steps(): ours.send(1), ours.recv()
        """
    ).started()
    job.until(lambda: job.status()["step"] > 30)
    (job.folder / "trouble").touch()
    time.sleep(10)
    said = said.format(pid=of_the_role(job, "server")[0]["pid"])
    assert said in first_finding(job, "hang").summary
