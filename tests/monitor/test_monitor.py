"""The monitor as a guest: where it runs, what it holds, and what happens when it fails."""

import os
import shutil
import signal
import stat
import sys
import time
from pathlib import Path

import pytest
from harness import TRAIN, cli, long, python, steps_in, wait_for, write_config
from monitor_harness import has_ended, monitor_of, with_executable, with_monitor
from rank_harness import aligned, forked_ranks, living, outcomes, stop, until_ranks
from watch_harness import column

from stepscope.store import run_log, samples
from stepscope.store.control import ControlFolder

SLOW_ROWS = """
class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 10**6
    def __getitem__(self, index):
        return time.sleep(0.1) or len(sys.modules["stepscope.util.threads"].running())
options = {"num_workers": 2, "generator": torch.Generator(), "multiprocessing_context": "fork"}
batches = iter(torch.utils.data.DataLoader(Rows(), **options))
between_steps = lambda: next(batches)
"""
OUR_THREADS = "[t.native_id for t in sys.modules['stepscope.util.threads'].running()]"


@pytest.fixture(autouse=True)
def the_job_starts_its_own_monitor(monkeypatch):
    monkeypatch.setenv("WARM_MONITOR", "")


def log_of(job):
    logs = [
        path for run in run_log.paths(ControlFolder(job.control)).values() for path in run.values()
    ]
    return run_log.read(logs[0]) if logs else None


def sampled(job, kind=run_log.SampleKind.ORDINARY_STEP):
    """The innermost functions in the run log."""
    log = log_of(job)
    taken = [sample for period in (log.periods if log else ()) for sample in period.samples]
    return {
        frame.function for node, its, _, _ in taken if its == kind for frame in log.stacks[node]
    }


def switches(pid, thread):
    rows = Path(f"/proc/{pid}/task/{thread}/status").read_text().splitlines()
    return [row for row in rows if "ctxt_switches" in row]


def test_one_monitor_serves_all_ranks_holds_nothing_of_theirs_and_ends_after_them(launch):
    job = until_ranks(launch(command=forked_ranks(3)), 3)
    monitor, ranks = monitor_of(job), [member.pid for member in job.process.members]
    assert {status["monitor"] for status in job.statuses()} == {monitor.pid}
    assert monitor.ppid() not in ranks and os.getsid(monitor.pid) != os.getsid(ranks[0])
    assert not any("libtorch" in mapping.path for mapping in monitor.memory_maps())
    assert monitor.cwd() == "/" and not {"losses", "output"} & {
        Path(file.path).name for file in monitor.open_files()
    }
    assert stat.S_IMODE(job.control.stat().st_mode) == 0o700
    helpers = job.until(monitor.children)
    stop(job)
    wait_for(lambda: all(map(has_ended, [monitor, *helpers])), "the monitor to end", timeout=10)


def test_an_idle_job_has_one_sleeping_thread_of_ours_and_its_workers_none(launch):
    job = launch(SLOW_ROWS).started()
    assert steps_in(job.capture(active=3))
    job.until(lambda: len(job.value(OUR_THREADS)) == 1)
    job.until(lambda: "Rows.__getitem__" in sampled(job, run_log.SampleKind.WORKER))
    (thread,) = job.value(OUR_THREADS)
    before, steps = switches(job.process.pid, thread), len(job.losses)
    job.until(lambda: len(job.losses) > steps + 50)
    assert switches(job.process.pid, thread) == before
    assert job.value("[next(batches).item() for _ in range(8)]") == [0] * 8


@pytest.mark.parametrize("fault", [signal.SIGKILL, long(signal.SIGSTOP)])
def test_a_lost_monitor_is_replaced_and_nothing_is_lost_or_done_twice(launch, fault, unharmed):
    job = launch().started()
    job.capture()
    job.until(lambda: log_of(job))
    first, began = monitor_of(job), log_of(job).periods[0].start
    helpers, run = job.until(first.children), job.status()["run"]
    first.send_signal(fault)
    monitor_of(job, other_than=first)
    wait_for(lambda: all(map(has_ended, [first, *helpers])), "the first monitor to end")
    step = job.value("step")
    job.until(lambda: column(job, "step")[-1] > step + 40)
    assert len(job.traces()) == 1 and job.status()["run"] == run
    unharmed(job)
    assert column(job, "step") == list(range(1, len(job.losses)))
    assert log_of(job).periods[0].start == began and "the monitor" not in job.output


@pytest.mark.long
def test_ranks_find_one_new_monitor_and_keep_a_waiting_request(launch):
    job = until_ranks(launch(command=forked_ranks(3)), 3)
    request = job.ask(start_step=job.statuses()[0]["step"] + 250, active=2)
    outcomes(job, request, 3, ["accepted"])
    (first := monitor_of(job)).kill()
    second = monitor_of(job, other_than=first)
    job.until(lambda: [status["monitor"] for status in living(job)] == [second.pid] * 3)
    aligned(outcomes(job, request, 3), 2)
    aligned(outcomes(job, job.ask(active=3), 3), 3)
    stop(job)
    assert len(job.traces()) == 6


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_a_job_that_ends_just_after_losing_its_monitor_has_finished(job, fault):
    monitor = monitor_of(job)
    job.do(f"os.kill({monitor.pid}, {int(fault)}); time.sleep(0.2); last_step = 0", wait=False)
    assert job.wait() == 0
    wait_for(lambda: has_ended(monitor) and job.status()["health"] == "finished", timeout=20)


def test_a_stopped_monitor_is_not_taken_for_a_stalled_job(job):
    monitor = monitor_of(job)
    job.do("while not os.path.exists('go'): time.sleep(0.01)", wait=False)
    monitor.suspend()
    try:
        job.until(lambda: job.status()["health"] == "unknown")
        assert "has stopped writing" in cli("status", job.control).stdout
    finally:
        monitor.resume()


@pytest.mark.parametrize("fault", ["missing", long("fails"), "ends", "import"])
def test_a_monitor_that_cannot_start_is_told_once(launch, tmp_path, true_losses, fault):
    programs = {
        "missing": "/no/python",
        "fails": shutil.which("false"),
        "ends": shutil.which("true"),
    }
    if fault == "import":
        command = with_monitor(tmp_path, "sys.modules['numpy'] = None", "last_step = 100")
    else:
        command = with_executable(programs[fault], "last_step = 100")
    job = launch(command=command)
    assert job.wait() == 0 and job.losses == true_losses(100)
    (said,) = job.output.splitlines()
    assert said.startswith("stepscope: the monitor cannot start: ")


def test_a_job_that_closes_all_its_files_is_seen_again(job):
    job.do("""
        os.closerange(losses + 1, 1000), os.closerange(3, losses)
        theirs = [open(f"file{n}", "wb", buffering=0) for n in range(9)]
    """)
    assert steps_in(job.capture())
    job.do("[file.write(b'theirs') for file in theirs]")
    job.finish()
    assert {path.read_bytes() for path in job.folder.glob("file?")} == {b"theirs"}


@pytest.mark.long
def test_the_job_hears_of_no_child_of_ours(tmp_path):
    code = """
        import ctypes, os, signal, torch
        ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)  # It adopts orphans, as a supervisor does.
        signal.signal(signal.SIGCHLD, lambda *_: print("a child has ended"))
        torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), 0.1).step()
        try:
            os.wait()
        except ChildProcessError:
            print("no children")
    """
    assert python(code, PROF_CONFIG_PATH=tmp_path).stdout == "no children\n"


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
def test_another_user_is_turned_away(job):
    code = f"""
        import os, socket
        client = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        client.settimeout(20)
        os.setuid(65534)
        client.connect("\\0" + {monitor_of(job).cmdline()[-1]!r})
        print(client.recv(100))
    """
    assert python(code).stdout == "b''\n"


def test_a_job_that_holds_the_gil_is_sampled(launch):
    job = launch("""
        import ctypes
        def hold():
            ctypes.PyDLL(None).usleep(50_000)
        between_steps = hold
    """).started()
    job.until(lambda: "hold" in sampled(job))
    assert job.status()["sampling"] is None


@pytest.mark.parametrize("why", ["does not let the monitor read", "not ASCII"])
def test_a_job_that_cannot_be_read_from_outside_samples_itself(launch, tmp_path, why):
    script = tmp_path / ("训练.py" if "ASCII" in why else "train.py")
    if "ASCII" in why and not os.path.exists(f"{os.path.dirname(sys.executable)}/austin"):
        pytest.skip("only Austin has that limit")
    # Root may read any process, unless its children lose CAP_SYS_PTRACE.
    undumpable = "import ctypes; prctl = ctypes.CDLL(None).prctl; prctl(24, 19), prctl(4, 0)\n"
    script.write_text(undumpable * ("ASCII" not in why) + TRAIN.read_text())
    job = launch(command=[script, SLOW_ROWS]).started()
    job.until(lambda: "<lambda>" in sampled(job) and job.status()["sampling"])
    assert why in cli("status", job.control).stdout
    workers = samples.read(job.capture(active=20, sample_s=2).parent / "rank0.samples").workers
    assert "Rows.__getitem__" in {frame.function for each in workers for frame in each.frames}


@pytest.mark.thorough
def test_the_watch_can_be_off_from_the_start(launch, tmp_path, unharmed):
    write_config(tmp_path / "control", {"watch": False})
    job = launch().started()
    time.sleep(1)
    assert monitor_of(job).children() == []
    unharmed(job, watch=False)
    assert log_of(job) is None and column(job, "step") == []


@pytest.mark.thorough
def test_a_hang_stays_one_when_its_monitor_is_replaced(job):
    job.until(lambda: len(column(job, "step")) > 50)
    job.do("def stuck(): time.sleep(999)\nstuck()", wait=False)
    job.until(lambda: job.status()["health"] == "stalled")
    (first := monitor_of(job)).kill()
    monitor_of(job, other_than=first)
    job.until(lambda: job.status()["health"] == "stalled")
    assert job.status()["stalled_after_s"] < 10  # The new one knows the job's pace.
    job.kill()
    assert job.status()["health"] == "killed" and "stuck" in sampled(
        job, run_log.SampleKind.LONG_STEP
    )
    assert "stuck" not in sampled(job)


def test_an_exec_is_told(job):
    job.do("os.execv('/bin/sh', ['sh', '-c', 'sleep 3; exit 7'])", wait=False)
    assert job.wait() == 7 and job.status()["health"] == "finished"
    (warning,) = job.status()["warnings"]
    assert "(exec)" in warning


def test_workers_are_counted_while_they_are_sampled_and_not_once_they_have_ended(launch):
    job = launch(SLOW_ROWS).started()

    def counts():
        log = log_of(job)
        return [period.workers for period in log.periods if period.workers] if log else []

    job.until(counts)
    job.do("""
        for _ in range(10):
            next(batches)
        batches = iter(range(10**6))
    """)
    monitor = monitor_of(job)
    job.finish()
    wait_for(lambda: has_ended(monitor))
    assert set(counts()) == {2}
