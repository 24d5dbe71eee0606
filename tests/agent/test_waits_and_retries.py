"""Things that do not answer, and errors that pass."""

import os
import signal
import time

import pytest
from harness import steps_in, write_config
from monitor_harness import with_monitor
from rank_harness import aligned, forked_ranks, free_port, living, outcomes, stop, until_ranks
from watch_harness import HOLD_THE_GIL, lines


def watched(launch, tmp_path):
    write_config(tmp_path / "control", {"hang_s": 1})
    job = launch(HOLD_THE_GIL).started()
    job.until(lambda: any(job.control.glob("stacks/*.frozen.txt")) and len(job.losses) > 60)
    return job


@pytest.mark.thorough
def test_a_suspension_is_not_taken_for_a_held_gil(launch, tmp_path):
    job = watched(launch, tmp_path)
    os.kill(job.process.pid, signal.SIGSTOP)
    time.sleep(3)
    os.kill(job.process.pid, signal.SIGCONT)
    steps = len(job.losses)
    job.until(lambda: len(job.losses) > steps + 100)
    assert "GIL" not in job.log
    job.do("hold_the_gil(4)")
    job.until(lambda: any("held the GIL" in line["message"] for line in lines(job, "hang")))


def test_passing_errors_switch_nothing_off(launch, tmp_path, unharmed):
    faults = """
        from failing import fail_once
        from stepscope.monitor import dispatcher, status_reporter
        from stepscope.monitor.watch import watcher
        fail_once(dispatcher.Dispatcher, "_offer")
        fail_once(status_reporter.StatusReporter, "_status")
        fail_once(watcher.Watcher, "poll")
    """
    job = launch(command=with_monitor(tmp_path, faults)).started()
    assert steps_in(job.capture())
    for name in ("_offer", "_status", "poll"):
        job.until(lambda name=name: job.output.count(f"planted in {name}") == 1)
    step = job.value("step")
    job.until(lambda: any(line["step"][-1] > step for line in lines(job, "steps")))
    unharmed(job)


def test_a_control_folder_that_cannot_be_made_at_first(launch, tmp_path, unharmed):
    (tmp_path / "control").touch()
    job = launch()
    job.until(lambda: "is not a folder" in job.output)
    (tmp_path / "control").unlink()
    unharmed(job.started())


def test_a_rank_that_is_stuck_in_the_store_stays_in_sight(launch, tmp_path):
    setup = """
        def between_steps():
            if rank == 0 and os.path.exists("stuck"):
                open("waiting", "w").close()
                torch.distributed.distributed_c10d._get_default_store().wait(["never"])
    """
    job = until_ranks(launch(command=forked_ranks(2, setup=setup)), 2)
    (tmp_path / "stuck").touch()
    job.until((tmp_path / "waiting").exists)
    since = time.time()
    job.until(lambda: min(status["updated"] for status in living(job)) > since + 4, timeout=20)


@pytest.mark.thorough
def test_nodes_meet_again_after_an_error_in_the_store(launch, tmp_path):
    setup = """
        import faults
        from stepscope.job.agent.reporter import JobStore
        def between_steps():
            if step == 20:
                faults.fail_once(JobStore, "_store")
    """
    command = forked_ranks(2, setup=setup)
    command.environs[1] |= {"GROUP_RANK": "1", "PROF_CONFIG_PATH": str(tmp_path / "elsewhere")}
    job = until_ranks(launch(command=command), 2)
    job.until(lambda: "cannot reach the other nodes" in job.log)
    aligned(outcomes(job, job.ask(active=2), 2), 2)
    stop(job)


SERVER = """
server = torch.distributed.TCPStore("127.0.0.1", {}, is_master=True)
time.sleep(200)
"""


def test_a_store_that_answers_only_as_the_interpreter_ends(launch, tmp_path):
    port = free_port()
    server = launch(SERVER.format(port), folder=tmp_path / "server", STEPSCOPE_DISABLE=1)
    setup = f"""
        store = torch.distributed.TCPStore("127.0.0.1", {port})
        torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
        torch.distributed.get_world_size = lambda *_: 2
        class Last:
            def __del__(self, kill=os.kill, sleep=time.sleep):
                kill({server.process.pid}, {int(signal.SIGCONT)})
                sleep(1)
        sys.last = Last()
    """
    job = launch(setup).started()
    os.kill(server.process.pid, signal.SIGSTOP)
    job.until(lambda: "cannot reach the other nodes: it does not answer" in job.log)
    assert steps_in(job.capture())
    job.finish()
