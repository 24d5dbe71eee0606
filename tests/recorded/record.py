"""Records real jobs for the tests of the rules: `record.py [NAME ...]`, on a quiet machine.

Each recording is `evidence/NAME.tar.xz`: what the job stored, with no path or name of this machine.
A job that measures itself adds `truth.json`.
"""

import json
import os
import shutil
import statistics
import sys
import tempfile
import textwrap
from functools import partial
from pathlib import Path

import psutil

HERE = Path(__file__).parent.absolute()
sys.path[:0] = [str(HERE.parent), str(HERE.parent / "support"), str(HERE.parents[1] / "benchmarks")]

from anonymous_archive import anonymise, pack  # noqa: E402
from harness import TESTS, TRAIN, Job, cli, wait_for, warm_parent, write_config  # noqa: E402
from monitor_harness import has_ended  # noqa: E402
from rank_harness import forked_ranks, outcomes, stop, torchrun, until_ranks  # noqa: E402
from recordings import report_on  # noqa: E402
from watch_harness import lines  # noqa: E402

FAULTS = """metric logger checkpoint evaluation dataset workers worker_startup thread gil
tiny_operators python_in_model forward_hook threads neighbours anomaly_detection collections
recompilation unfused_optimizer indexing embedding"""
WITH_NO_NEAR_MISS = """none misleading_names shared_helper iterator sampler gradient_hook float64
numpy_between_operators compressed tensor_metric loop_in_the_loss recomputed"""
ON_A_DEVICE = """never_waits reads_every_fifth_loss reads_the_loss_before_backward hidden_python
hidden_loading hidden_behind_forward only_rank_0_logs python_with_no_loader slow_loading
upload_that_is_half_hidden python_in_the_model syncs_in_the_model metric metric_before_backward
host_slows device_slows batches_grow metric_begins one_host_is_slow one_device_is_slow
frequent_evaluation"""
UNTIMED = "never_waits reads_every_fifth_loss hidden_python"
PARALLEL = ("slower", "more", "logging", "moving", "stage", "none")
started = []


def launch(folder, command, **environ):
    started.append(Job(folder, command, environ, warm_parent()))
    return started[-1]


def past_step(job, step):
    job.until(lambda: min([status["step"] for status in job.statuses()] or [0]) > step, timeout=200)
    return job


def keep_only_the_capture(job):
    monitors = [psutil.Process(s["monitor"]) for s in job.statuses(starting=True)[:1]]
    job.kill()
    wait_for(lambda: all(map(has_ended, monitors)), "the monitor to end")
    shutil.rmtree(job.control)


def capture(folder, fault, size=1, **config):
    job = launch(folder, [HERE / "faulty.py", fault, size])
    request = job.ask(**{"start_step": 25, "active": 3, "sample_s": 3} | config)
    job.started().trace(request)
    keep_only_the_capture(job)


def run_and_capture(folder, fault, size=1):
    job = past_step(
        launch(folder, [HERE / "faulty.py", fault, size]), 500 if fault == "leak" else 300
    )
    job.capture(active=3, sample_s=3)
    stop(job)


def on_a_device(folder, name, **config):
    """The benchmark asks its job in all three ways."""
    import device_findings

    environ = os.environ | {"DEVICE": "sim"} | device_findings.simulated_device()
    folder.rmdir()
    device_findings.ask(name, device_findings.load_cases("sim")[name], folder, environ, config)
    keep_the_answers(folder)


def keep_the_answers(folder):
    # The monitor may have written a manifest where the capture was before it was renamed.
    for path in (folder / "results", folder / "__pycache__", *folder.glob("*-step*")):
        shutil.rmtree(path, ignore_errors=True)
    (folder / "capture").rename(folder / "first-step")
    if (saving := folder / "saving").exists():
        (folder / "truth.json").write_text(json.dumps({"saving_us": float(saving.read_text())}))


def attach(folder, command, ranks=0):
    """A job of several ranks is started by torchrun, and tells when each is ready."""
    job = Job(folder, command, {"PROF_CONFIG_PATH": ""}, None if ranks else warm_parent())
    started.append(job)
    job.until(lambda: len(list(folder.glob("ready*"))) == ranks)
    done = cli("attach", job.process.pid, "--seconds", 5, "--out", folder / "attached")
    assert done.returncode == 0, done.stderr


def median_step_us(job, since, count):
    def walls():
        own = [line for line in lines(job, "steps") if line["rank"] == 0]
        columns = (
            zip(line["step"], line["wall_us"], line["profiled"], strict=True) for line in own
        )
        found = [wall for rows in columns for step, wall, ours in rows if step > since and not ours]
        return len(found) >= count and found[:count]

    return statistics.median(job.until(walls))


def parallel(folder, fault, steps=10):
    """The job goes on without its fault, which gives the true saving."""
    job = until_ranks(launch(folder, forked_ranks(3, script=HERE / "parallel.py", setup=fault)), 3)
    before_us = median_step_us(job, 3, 40)
    outcomes(job, job.ask(active=steps, record_shapes=True, sample_s=2), 3, ["saved"])
    shutil.copytree(job.control, folder / "faulty")
    (folder / "mended").touch()
    saving_us = before_us - median_step_us(job, job.statuses()[0]["step"] + 25, 15)
    (folder / "truth.json").write_text(json.dumps({"saving_us": saving_us}))
    keep_only_the_capture(job)
    (folder / "faulty").rename(job.control)


def planted(folder, fault, ranks):
    command = forked_ranks(ranks, script=TESTS / "jobs/planted.py", setup=fault)
    job = past_step(until_ranks(launch(folder, command, ROWS=16), ranks), 25)
    outcomes(job, job.ask(active=4, sample_s=2), ranks, ["saved"])
    shutil.copytree(job.control, folder / "running")
    keep_only_the_capture(job)
    (folder / "running").rename(job.control)


def night(folder, *arguments):
    assert launch(folder, [HERE / "night.py", *arguments]).wait() == 0


def restart(folder):
    night(folder, "play")
    job = launch(folder, [HERE / "night.py", "play"]).started()
    job.until(lambda: job.status()["step"] > 20)
    job.capture(active=2)
    assert job.wait() == 0


def ended(folder, setup):
    launch(folder, [TRAIN, "pause = 0.01\n" + textwrap.dedent(setup)]).wait()


def hang(folder):
    setup = "pause = 0.01\ndef wait_for_a_lock(): time.sleep(999)\n"
    setup += "def between_steps(): step == 300 and rank == 1 and wait_for_a_lock()"
    job = until_ranks(launch(folder, forked_ranks(2, setup=setup)), 2)
    job.until(lambda: (job.statuses()[0]["since_last_step_s"] or 0) > 15)
    for member in job.process.members:
        os.kill(member.pid, 19)


def a_rank_slows(folder):
    setup = "pause = 0.02\ndef upload(): time.sleep(0.06 * (rank == 1 and step > 150))\n"
    job = until_ranks(launch(folder, forked_ranks(2, setup=setup + "between_steps = upload")), 2)
    stop(past_step(job, 240))


def cut_in_a_stall(folder, whole_steps):
    write_config(folder / "control", {"start_step": 3, "active": 9, "max_window_s": 1})
    ended(
        folder,
        f"""
        last_step = 9
        def between_steps():
            with torch.profiler.record_function("fetch"):
                time.sleep(3 * (step == 3 + {whole_steps}))
        """,
    )


def serve(folder, how, fault):
    job = launch(folder, [TESTS / "jobs/serve.py", how, fault])
    job.until(lambda: job.statuses(starting=True))
    assert cli("capture", job.control, "--seconds", 3).returncode == 0
    keep_only_the_capture(job)


def in_the_loop(body, last_step):
    setup = f"last_step = {last_step}\ndef upload(): {body}\nbetween_steps = upload"
    return partial(ended, setup=setup)


# Each caller takes an eighth of a step, which alone would be too little.
EQUAL_CALLERS = """
pause, last_step = 0, 200
model[1].forward = lambda x: time.sleep(0.05) or x
def request(): time.sleep(0.01)
def push(): request()
def poll(): request()
def renew(): request()
def loop():
    while step < last_step:
        train_step()
        push()
        poll()
        renew()
"""
SWEEP = """
pause, last_step = 0.01, 700
def between_steps():
    global pause, optimizer
    if step == 400:
        pause, optimizer = 0.05, torch.optim.SGD(model.parameters(), 0.01)
"""
UNARMED = TESTS / "jobs/unarmed.py"
CASES = {
    **{name: partial(capture, fault=name) for name in f"{FAULTS} {WITH_NO_NEAR_MISS}".split()},
    **{f"{name}-near": partial(capture, fault=name, size=0.02) for name in FAULTS.split()},
    "evaluation": partial(capture, fault="evaluation", start_step=22, active=8),
    "recompilation": partial(capture, fault="recompilation", start_step=4),
    "tiny_operators-few": partial(capture, fault="tiny_operators", size=0.25),
    "tiny_operators": partial(capture, fault="tiny_operators", active=1),
    "unfused_optimizer": partial(capture, fault="unfused_optimizer", active=1),
    "one_collection": partial(capture, fault="one_collection", active=12),
    "one_by_one": partial(capture, fault="one_by_one", active=1),
    "history-run": partial(run_and_capture, fault="history"),
    "none-light": partial(capture, fault="none", detail="light"),
    **{f"device-{name}": partial(on_a_device, name=name) for name in ON_A_DEVICE.split()},
    **{
        f"untimed-{name}": partial(on_a_device, name=name, device_time=False)
        for name in UNTIMED.split()
    },
    "workers_in_pairs-run": partial(run_and_capture, fault="workers_in_pairs"),
    "metric-run": partial(run_and_capture, fault="metric"),
    "evaluation-run": partial(run_and_capture, fault="evaluation"),
    "tensor_metric-run": partial(run_and_capture, fault="tensor_metric"),
    "behind_a_slow_spell-run": partial(run_and_capture, fault="behind_a_slow_spell", size=0.5),
    "growing-run": partial(run_and_capture, fault="growing"),
    "none-run": partial(run_and_capture, fault="none"),
    **{
        f"{name}-attach": partial(attach, command=[HERE / "faulty.py", name, 1])
        for name in ("metric", "evaluation", "gil", "none")
    },
    "ranks-data-attach": partial(
        attach, command=torchrun(2, script=UNARMED, setup="data"), ranks=2
    ),
    "ranks-hang-attach": partial(
        attach, command=torchrun(3, script=UNARMED, setup="hang"), ranks=3
    ),
    "server-attach": partial(attach, command=[TESTS / "jobs/serve.py", "queue", "none"]),
    "server-loop": partial(serve, how="loop", fault="tokenize"),
    "server-queue": partial(serve, how="queue", fault="tokenize"),
    "server-threads": partial(serve, how="threads", fault="fetch_features"),
    **{f"ranks-{name}": partial(parallel, fault=name) for name in PARALLEL},
    "ranks-small": partial(parallel, fault="small", steps=2),
    "ranks-prefetch": partial(parallel, fault="prefetch", steps=5),
    "ranks-any_source": partial(parallel, fault="any source", steps=5),
    "ranks-unlucky": partial(parallel, fault="unlucky", steps=3),
    "ranks-now_and_then": partial(parallel, fault="now and then"),
    **{f"ddp-{f}": partial(planted, fault=f, ranks=3) for f in ("data", "forward", "backward")},
    "ddp-communication": partial(planted, fault="communication", ranks=2),
    "ranks-slowdown": a_rank_slows,
    "night": lambda folder: night(folder, "storage", 0),
    "night-worker": lambda folder: night(folder, "storage", 1),
    "rollout-restart": restart,
    "equal_callers": partial(ended, setup=EQUAL_CALLERS),
    "drift": in_the_loop("time.sleep(step / 10_000)", 500),
    "steady": in_the_loop("pass", 400),
    "periodic": in_the_loop("time.sleep(0.3 * (step % 25 == 0))", 400),
    "sweep": partial(ended, setup=SWEEP),
    "speedup": in_the_loop("time.sleep(0.03 * (step < 200))", 700),
    "long_steps": partial(
        ended,
        setup="last_step = 600\n"
        "model[0].weight.register_hook(lambda _: time.sleep(step % 100 == 50))",
    ),
    "hang": hang,
    "leak": partial(run_and_capture, fault="leak"),
    "leak-near": partial(run_and_capture, fault="leak", size=0.02),
    "crash": in_the_loop("assert step < 200, 'the loss is NaN'", 999),
    "killed": in_the_loop("step == 200 and (time.sleep(2.6), os.kill(os.getpid(), 9))", 999),
    "out_of_memory": in_the_loop("step == 200 and torch.ones(10**15)", 999),
    "cut-0": partial(cut_in_a_stall, whole_steps=0),
    "cut-2": partial(cut_in_a_stall, whole_steps=2),
}


def keep(folder, name):
    kept = [path for path in sorted(folder.glob("*/**/*")) if "log" not in path.parts[-2:]]
    anonymise(kept, {folder: "/job", os.environ["STEPSCOPE_LOCAL_DIR"]: "/dev/shm"})
    pack([*kept, folder / "truth.json"], folder, HERE / f"evidence/{name}.tar.xz")


def main():
    (HERE / "evidence").mkdir(exist_ok=True)
    for name in sys.argv[1:] or CASES:
        print(name, flush=True)
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary:
            os.environ["STEPSCOPE_LOCAL_DIR"] = f"{temporary}/local"
            (folder := Path(temporary, "job")).mkdir()
            job = None
            try:
                CASES[name](folder)
            finally:
                while started:
                    (job := started.pop()).kill()
            if job and job.control.exists():
                job.statuses()  # This waits until the monitor has written how the job ended.
            keep(folder, name)
        # A busy machine shows here, as a `cpu_contention` that was not planted.
        print("  finds", [finding.kind for finding in report_on(name).findings], flush=True)


if __name__ == "__main__":
    main()
