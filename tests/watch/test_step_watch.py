import json
import os
import pty
import subprocess
import sys

import psutil
import pytest
from harness import cli, manifest_of, steps_in, wait_for, write_config
from rank_harness import aligned, forked_ranks, outcomes, stop, until_ranks
from watch_harness import HOLD_THE_GIL, column, lines


def configured(launch, tmp_path, setup="", command=None, **config):
    write_config(tmp_path / "control", config)
    return launch(setup, command=command)


def past_step(job, step):
    job.until(lambda: min([s["step"] for s in job.statuses()] or [0]) > step, f"step {step}")
    return job


@pytest.mark.parametrize(
    ("setup", "large", "small"),
    [
        ("between_steps = wait", "loop_us", "forward_us"),
        ("model[1].forward = lambda x: wait() or x", "forward_us", "loop_us"),
    ],
)
def test_forward_is_the_time_in_the_model(launch, setup, large, small):
    job = launch(f"pause, wait = 0, lambda: time.sleep(0.08)\n{setup}").started()
    job.until(lambda: job.status()["step"] > 40)
    median = job.status()["recent"]["median"]
    assert median[large] > median[small]


def test_each_part_of_a_step_is_recorded_and_survives_a_kill(launch, browser, tmp_path):
    job = launch("""
        import gc
        class Slow(torch.utils.data.IterableDataset):
            def __iter__(self):
                while True:
                    yield time.sleep(0.03) or 0
        batches = iter(torch.utils.data.DataLoader(Slow(), generator=torch.Generator()))
        optimizer.register_step_pre_hook(lambda *_: time.sleep(0.02))
        def between_steps():
            next(batches)
            if step == 20:
                gc.collect()
            if step == 40:
                save_checkpoint()
        def save_checkpoint():
            time.sleep(1.5)
    """)
    job.started().until(lambda: lines(job, "slow_step") and 45 in column(job, "step"))
    assert psutil.Process(job.process.pid).net_connections() == []
    job.kill()
    steps = column(job, "step")
    assert steps == list(range(1, len(steps) + 1))
    for name, least in (("data_us", 30_000), ("optimizer_us", 20_000), ("loop_us", 6_000)):
        assert least <= sorted(column(job, name))[len(steps) // 2]
    # The monitor may still be adding the last steps.
    names = ("wall", "data", "loop", "forward", "backward", "optimizer")
    parts = (column(job, f"{name}_us")[: len(steps)] for name in names)
    assert all(sum(own) <= wall + 5 for wall, *own in zip(*parts, strict=True))
    collections = column(job, "gc_us")
    assert collections[steps.index(20)] > 10 * max(sorted(collections)[len(steps) // 2], 10)
    assert 0 < sum(column(job, "cpu_us")) < sum(column(job, "wall_us")) / 2
    assert lines(job, "steps")[-1]["host_bytes"] > 50 << 20
    (slow,) = [line for line in lines(job, "slow_step") if line["step"] == 40]
    assert slow["places"][0]["share"] > 0.8 and "save_checkpoint" in slow["places"][0]["frames"][-1]

    done = cli("report", job.control, "--html", tmp_path / "report.html")
    assert done.returncode == 0 and "in save_checkpoint" in done.stdout
    page = browser(tmp_path / "report.html")
    wait_for(lambda: page.find_elements("css selector", "#history canvas"), timeout=10)
    assert "Step 40" in page.find_element("css selector", "#history").get_attribute("textContent")


@pytest.mark.long
def test_the_log_is_capped_and_one_key_turns_the_watch_off(launch, tmp_path, unharmed):
    setup = "import gc; pause = 0.002; plain = torch.autograd.Variable._execution_engine"
    job = configured(launch, tmp_path, setup, step_log_mb=0.01).started()
    job.until(lambda: column(job, "step")[:1] > [1], "the oldest steps to go")
    job.do("pause = 0.03")
    job.until(lambda: len(list(job.control.glob("steps/*"))) == 2)
    hooked = "[torch.autograd.Variable._execution_engine is not plain, len(gc.callbacks)]"
    is_hooked, callbacks = job.value(hooked)
    job.outcome(write_config(job.control, {"watch": False}))
    assert is_hooked and job.until(lambda: job.value(hooked) == [False, callbacks - 2])
    assert job.status()["recent"] is None and "left out" not in job.output
    unharmed(job)


@pytest.mark.thorough
def test_a_slowdown_is_captured_once_and_spares_the_users_window(launch, tmp_path, browser):
    job = launch("pause = 0.04").started()
    config = {"start_step": 10**6, "active": 2, "record_shapes": True}
    triggers = {"slowdown": 2, "cooldown_s": 0, "max_captures": 1}
    users = write_config(job.control, config | {"triggers": triggers})
    past_step(job, 70)
    onset = job.value("globals().update(pause=0.2) or step")
    trace = job.trace("trigger-1")
    manifest = manifest_of(trace)
    assert manifest["trigger"]["kind"] == "slowdown" and manifest["config"]["record_shapes"]
    # How soon it is caught depends on the noise before it, so the detectors' own tests check that.
    assert onset < manifest["trigger"]["step"] and len(steps_in(trace)) == 2
    job.until_state("waiting")
    assert [o["kind"] for o in job.status()["outcomes"] if o["request"] == users] == ["accepted"]

    job.do("pause = 0.03")
    past_step(job, job.value("step") + 100).do("pause = 0.2")
    job.until(lambda: len(lines(job, "trigger")) == 2)
    assert "max_captures is 1" in lines(job, "trigger")[1]["message"] and len(job.traces()) == 1
    cli("report", trace.parent, "--html", tmp_path / "report.html")
    chart = browser(tmp_path / "report.html").find_element("css selector", "#history .plot")
    steps = [line["step"] for line in lines(job, "trigger")]
    assert f"{steps[0]}, {steps[1]}. " in chart.get_attribute("aria-label")


@pytest.mark.thorough
def test_our_own_window_does_not_fire(launch, tmp_path):
    setup = (
        "import faults; between_steps = lambda: time.sleep(0.15 * (faults.phase() == 'recording'))"
    )
    job = configured(launch, tmp_path, setup, start_step=60, active=20, triggers={"slowdown": 4})
    past_step(job, 120).finish()
    profiled = dict(zip(column(job, "step"), column(job, "profiled"), strict=True))
    assert lines(job, "trigger") == [] and [profiled[n] for n in (59, 60, 79)] == [0, 1, 1]


@pytest.mark.long
def test_a_leak_is_captured(launch, tmp_path):
    setup = "kept = []; between_steps = lambda: kept.append(b'x' * 200_000)"
    job = configured(launch, tmp_path, setup, triggers={"memory_growth": 1.1}).started()
    assert "host memory has grown" in manifest_of(job.trace("trigger-1"))["trigger"]["message"]


def test_a_hang_writes_stacks_also_under_the_gil(launch, tmp_path, unharmed):
    job = configured(launch, tmp_path, HOLD_THE_GIL, hang_s=1.5).started()
    job.do("def stuck(): open('wakes').close()\nos.mkfifo('wakes'); stuck()", wait=False)
    job.until(lambda: "no step for" in job.output and any(job.control.glob("stacks/*.hang.json")))
    open(job.folder / "wakes", "w").close()
    job.until((job.folder / "done").exists)
    assert "stuck" in next(job.control.glob("stacks/*.hang.json")).read_text()
    assert float(job.output.split("no step for ")[1].split()[0]) >= 1.5
    job.do("hold_the_gil(8)", wait=False)
    job.until(lambda: "hold_the_gil" in next(job.control.glob("stacks/*.frozen.txt")).read_text())
    shown = cli("stacks", job.control).stdout
    assert "holding the GIL" in shown and shown.splitlines()[-1].split()[0] == "hold_the_gil"
    unharmed(job)


def test_the_jobs_own_fault_timer_is_left_alone(launch, tmp_path):
    setup = "import faulthandler; faulthandler.dump_traceback_later(6, exit=True)"
    job = configured(launch, tmp_path, setup, hang_s=1)
    assert job.wait() == 1 and "Timeout (0:00:06)" in job.output


@pytest.mark.long
def test_ranks_share_one_trigger_and_the_odd_stack_comes_first(launch, tmp_path):
    setup = """
        pause = 0.04
        def between_steps():
            time.sleep(0.2 * (rank == 1 and os.path.exists("slow")))
            while rank == 2 and os.path.exists("hang"):
                wait_for_a_lock()
        def wait_for_a_lock():
            time.sleep(0.5)
    """
    command = forked_ranks(3, setup=setup)
    job = configured(launch, tmp_path, command=command, active=2, triggers={"slowdown": 3})
    past_step(until_ranks(job, 3), 60)
    (tmp_path / "slow").touch()
    aligned(outcomes(job, "trigger-1", 3), 2)
    (tmp_path / "hang").touch()
    job.until(lambda: all(status["since_last_step_s"] > 2 for status in job.statuses()))
    groups = json.loads(cli("stacks", job.control, "--json").stdout)["runs"][0]["groups"]
    assert [group["ranks"] for group in groups] == [[2], [0, 1]]
    assert "wait_for_a_lock" in groups[0]["frames"][-1]
    (tmp_path / "hang").unlink()
    stop(job)
    assert len(job.traces()) == 3
    for rank in range(3):
        steps = sorted(
            s for line in lines(job, "steps") if line["rank"] == rank for s in line["step"]
        )
        assert steps == list(range(1, job.statuses()[rank]["step"]))


@pytest.mark.long
def test_top_is_live_and_feeds_tensorboard_until_the_job_ends(job, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "stepscope", "top", job.control, "--interval", "0.5"]
    command += ["--tensorboard", tmp_path / "board"]
    top = subprocess.Popen(command, stdout=theirs, env=os.environ | {"TERM": "xterm"})
    shown = b""
    while shown.count("▅".encode()) < 30:
        shown += os.read(ours, 4096)
    job.finish()
    assert top.wait(30) == 0
    board = EventAccumulator(str(next(tmp_path.glob("board/*/rank0")))).Reload()
    scalars = board.Scalars("step_ms/wall")
    assert [scalar.step for scalar in scalars] == column(job, "step")
    assert scalars[3].value == pytest.approx(column(job, "wall_us")[3] / 1000)
