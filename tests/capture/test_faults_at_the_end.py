"""Jobs that end, hang or grow inside a window."""

import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from close_paths import BOTH_PATHS, FAST_PATH_FIRST, NEEDS_FAST
from harness import cli, long, manifest_of, names, steps_in, write_config

from stepscope.analysis import analyse
from stepscope.procfs.memory import free_bytes
from stepscope.store import samples

ENDINGS = {
    "exception": ("1 / 0", 1, "ZeroDivisionError"),
    "exit": ("sys.exit(3)", 3, ""),
    "ctrl-c": ("os.kill(os.getpid(), 2) or time.sleep(9)", -signal.SIGINT, "KeyboardInterrupt"),
    "normal": ("globals().update(last_step=0)", 0, ""),
}


@pytest.mark.parametrize("phase", ["recording", "writing"])
@pytest.mark.parametrize("ending", ENDINGS)
def test_an_ending_keeps_its_code_and_saves_the_window(
    launch, tmp_path, true_losses, ending, phase
):
    action, code, traceback = ENDINGS[ending]
    write_config(tmp_path / "control", {"start_step": 2, "active": 3, "with_stack": True})
    job = launch(
        f"""
        import faults, signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        ending = faults.once_in({phase!r}, lambda: {action})
        between_steps = lambda: step >= 4 and ending()
        """,
        STEPSCOPE_CLOSE="stock" if ending == "exit" else "auto",
    )
    assert job.wait() == code and traceback in job.output
    (trace,) = job.traces()
    manifest = manifest_of(trace)
    assert (manifest["partial"], manifest["steps"]) == (
        (True, 2) if phase == "recording" else (False, 3)
    )
    assert steps_in(trace) == [2, 3, 4]
    assert job.status()["state"] == "exited" and job.losses == true_losses(len(job.losses))
    assert not list(Path(os.environ["STEPSCOPE_LOCAL_DIR"]).glob("*/staging/*"))


@BOTH_PATHS
def test_an_ending_in_the_warmup(launch, tmp_path, close):
    write_config(tmp_path / "control", {"start_step": 2, "warmup": 50})
    job = launch("last_step = 5", STEPSCOPE_CLOSE=close)
    assert job.wait() == 0 and not job.traces()
    assert "the window ended in its warm-up: the job ended" in job.output


LONG_CLOSE = """
import ctypes, faults, signal
signal.signal(signal.SIGINT, signal.default_int_handler)
libc = ctypes.CDLL(None)
libc.strdup.restype = ctypes.c_void_p
libc["__cxa_atexit"](libc.puts, ctypes.c_void_p(libc.strdup(b"their exit handler")), None)
def between_steps():
    if step == 2:
        faults.busy(150_000)
    if step == last_step:
        open("ended", "w").close()
        sys.exit(5)
"""


@NEEDS_FAST
@pytest.mark.parametrize(
    ("phase", "stop"),
    [
        ("recording", "limit"),
        long("writing", "ctrl-c"),
        long("recording", "no wait"),
        long("recording", "ctrl-c"),
        long("writing", "limit"),
        long("writing", "no wait"),
    ],
)
def test_an_exit_does_not_wait_for_a_long_close(launch, tmp_path, phase, stop):
    config = {"start_step": 2, "active": 3, "with_stack": True, "record_shapes": True}
    write_config(tmp_path / "control", config | {"max_memory_mb": 10**5, "close": "fast"})
    wait = {"limit": 0.2, "no wait": 0, "ctrl-c": 60}[stop]
    last_step = 4 if phase == "recording" else 5
    job = launch(f"last_step = {last_step}" + LONG_CLOSE, STEPSCOPE_EXIT_WAIT=wait)
    job.until((tmp_path / "ended").exists)
    if stop == "ctrl-c":
        time.sleep(0.2)
        os.kill(job.process.pid, signal.SIGINT)
    assert job.wait() == 5 and "their exit handler" in job.output
    assert not job.traces()
    assert ("interrupted" if stop == "ctrl-c" else f"{wait} s (STEPSCOPE_EXIT_WAIT)") in job.output
    assert "Traceback" not in job.output


@NEEDS_FAST
def test_training_advances_during_a_close(launch):
    job = launch(STEPSCOPE_CLOSE="fast").started()
    job.do("""
        import faults
        from stepscope.job.native import fast_close
        library, steps_taken = fast_close._library(), {}
        def counting(name, call):
            def counted(*arguments):
                before, result = step, call(*arguments)
                steps_taken[name] = step - before
                return result
            return counted
        for name in ("finalize", "save", "destroy"):
            setattr(library, name, counting(name, getattr(library, name)))
        act = faults.once_in("recording", lambda: faults.busy(30_000), 0)
        def between_steps():
            global pause
            act()
            pause = 0.001 if faults.phase() == "writing" else 0.03
    """)
    job.capture(active=2, record_shapes=True)
    steps_taken = job.value("steps_taken")
    assert len(steps_taken) == 3 and min(steps_taken.values()) > 3, steps_taken


@pytest.mark.parametrize("options", [long({}), {"with_stack": True, "profile_memory": True}])
def test_the_jobs_activations_do_not_count_against_the_budget(launch, options):
    job = launch("""
        def between_steps():
            activations = torch.ones(2**26)
            time.sleep(0.2)
    """).started()
    job.until(lambda: len(job.losses) > 3)
    assert not manifest_of(job.capture(active=3, max_memory_mb=500, **options))["partial"]


@pytest.mark.long
def test_python_calls_with_no_operator_and_no_step_count_against_the_budget(launch):
    job = launch("""
        import faults
        def spin():
            while faults.phase() == "recording":
                pass
        between_steps = faults.once_in("recording", spin, 0)
    """).started()
    trace = job.capture(active=9, with_stack=True, max_memory_mb=20)
    assert "max_memory_mb" in manifest_of(trace)["reason"]


def test_signal_handlers_stay_the_jobs_own(launch, unharmed):
    job = launch("""
        import signal
        def alarm(*_):
            raise TimeoutError("the job's own")
        signal.signal(signal.SIGUSR1, alarm)
        handlers = lambda: [str(signal.getsignal(number)) for number in range(1, 32)]
        before = handlers()
    """).started()
    job.capture()
    assert job.value("handlers() == before")

    # The handler's error reaches the job even when the signal lands in our code.
    job.do("""
        from stepscope.job.backends import ranges
        begin, plain_step, caught = ranges.begin, train_step, []
        def interrupted(name):
            ranges.begin = begin
            signal.raise_signal(signal.SIGUSR1)
        ranges.begin = interrupted
        def train_step():
            try:
                plain_step()
            except TimeoutError as error:
                caught.append(str(error))
    """)
    assert "interrupted" in job.outcome(job.ask(active=5))["message"]
    assert job.value("caught") == ["the job's own"]
    unharmed(job)


@pytest.mark.parametrize("phase", ["recording", long("writing")])
def test_sigkill_leaves_nothing_half_done(launch, phase):
    job = launch("import faults; between_steps = lambda: faults.busy(1500)").started()
    process, whole = psutil.Process(job.process.pid), job.capture(active=10)
    job.ask(active=10**6 if phase == "recording" else 10)
    job.until_state(phase)
    assert not process.children(recursive=True)
    assert not [
        m.path for m in process.memory_maps() if "/dev/shm" in m.path and "KMP" not in m.path
    ]
    job.process.kill()
    job.wait()
    # The close may have finished before the kill.
    assert job.traces() == [whole] or phase == "writing"
    assert {len(steps_in(trace)) for trace in job.traces()} == {10}
    assert "Dead: rank 0" in cli("status", job.control).stdout


@FAST_PATH_FIRST
def test_budgets_end_a_window_early(launch, unharmed, close):
    job = launch("import faults; between_steps = faults.busy", STEPSCOPE_CLOSE=close).started()
    for limit in ("max_memory_mb", 50), ("max_window_s", 0.3):
        outcome = job.outcome(job.ask(active=10**6, **dict([limit])))
        assert limit[0] in manifest_of(outcome["trace"])["reason"] and limit[0] in job.log

    # Such as an evaluation loop, in which no step comes to end the window.
    job.do("""
        def evaluate():
            while faults.phase() == "recording":
                faults.busy(10)
                time.sleep(0.001)
        between_steps = faults.once_in("recording", evaluate)
    """)
    assert manifest_of(job.capture(active=9, max_memory_mb=50))["partial"]
    unharmed(job)


@BOTH_PATHS
def test_the_trace_of_a_job_that_hangs_is_saved(launch, unharmed, close):
    job = launch("import faults; os.mkfifo('stuck')", STEPSCOPE_CLOSE=close).started()
    job.do("""
        def hang():
            with torch.profiler.record_function("the culprit"):
                open("stuck").close()
        between_steps = faults.once_in("recording", hang)
    """)
    trace = job.capture(active=9, max_window_s=0.5, with_stack=True)
    assert "does not answer" in manifest_of(trace)["reason"]
    assert "the culprit" in names(trace, "user_annotation")
    open(job.folder / "stuck", "w").close()
    unharmed(job)
    assert len(job.traces()) == 2


def test_a_job_that_exits_while_a_daemon_thread_trains(launch, tmp_path):
    write_config(tmp_path / "control", {"start_step": 1, "active": 99})
    setup = """
        import threading
        parked = threading.Event()
        between_steps = lambda: step == 5 and (parked.set() or time.sleep(99))
        threading.Thread(target=loop, daemon=True).start()
        parked.wait()
        # The exit falls into the middle of a check of the budget, which must not undo it.
        from stepscope.job.capture.window import Budget
        checking = threading.Event()
        Budget.out_of_memory = lambda _: checking.set() or time.sleep(1)
        checking.wait()
        sys.exit(4)
    """
    job = launch(setup)
    assert job.wait() == 4
    assert [manifest_of(trace)["steps"] for trace in job.traces()] == [4]


def test_free_memory_is_the_least_of_the_host_and_its_control_groups(tmp_path):
    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return free_bytes(tmp_path / "proc", tmp_path / "cg")

    assert write({"proc/meminfo": "MemAvailable: 9 kB\n"}) == 9216
    version_2 = {"max": "5000", "current": "3000", "stat": "inactive_file 500"}
    files = {f"cg/job/memory.{name}": text for name, text in version_2.items()}
    assert (
        write(files | {"proc/self/cgroup": "0::/job/task", "cg/job/task/memory.max": "max"}) == 2500
    )
    version_1 = {"limit_in_bytes": "900", "usage_in_bytes": "100", "stat": "total_inactive_file 1"}
    files = {f"cg/memory/memory.{name}": text for name, text in version_1.items()}
    assert write(files | {"proc/self/cgroup": "4:cpu:/\n3:memory:/docker/1"}) == 801


def test_a_window_that_is_cut_in_a_stall_says_in_which_step(launch, tmp_path):
    write_config(tmp_path / "control", {"start_step": 3, "active": 9, "max_window_s": 1})
    job = launch("between_steps = lambda: step == 3 and time.sleep(999)")
    (trace,) = job.until(job.traces)
    assert analyse(trace).ranks[0].unfinished_step.step == 3


@pytest.mark.parametrize("how", ["kill", "os._exit"])
def test_a_closed_window_outlives_a_job_that_dies_while_sampling_goes_on(launch, how):
    job = launch().started()
    job.ask(active=2, sample_s=60)
    (manifest,) = job.until(lambda: [*job.folder.glob("*/rank0.manifest")], "the capture", 20)
    if how == "kill":
        job.process.kill()
    else:
        job.do("os._exit(0)", wait=False)
    job.wait()
    (trace,) = job.traces()
    assert len(steps_in(trace)) == manifest_of(trace)["steps"] == 2
    assert samples.read(manifest.with_suffix(samples.SUFFIX)).periods[0].traced
    assert analyse(trace.parent).problems == []


def test_capture_names_the_trace_of_a_job_that_dies_while_sampling_goes_on(launch, tmp_path):
    write_config(tmp_path / "control", {"sample_s": 60})
    job = launch().started()
    with ThreadPoolExecutor() as pool:
        asked = pool.submit(cli, "capture", job.control, "--json")
        job.until(lambda: job.traces() and str(job.traces()[0].parent) in job.log, "the trace", 30)
        job.process.kill()
    answer, (trace,) = json.loads(asked.result().stdout), job.traces()
    assert answer["traces"] == [str(trace)] and len(answer["problems"]) == 1
    assert json.loads(cli("status", job.control, "--json").stdout)["captures"] == [
        str(trace.parent)
    ]


def test_a_capture_that_is_moved_while_sampling_goes_on_has_a_flaw(launch):
    job = launch().started()
    request = job.ask(active=2, sample_s=3)
    (manifest,) = job.until(lambda: [*job.folder.glob("*/rank0.manifest")], "the capture")
    manifest.parent.rename(job.folder / "moved")
    assert job.outcome(request)["flaw"] and len(steps_in(job.traces()[0])) == 2


def test_a_window_that_is_interrupted_as_it_opens_leaves_the_next_one_alone(launch):
    job = launch("""
        import contextlib, threading
        from stepscope.util import threads
        start, plain_step = threads.Thread.__init__, train_step
        late, may_run = [], threading.Event()

        def start_and_interrupt(self, name, target, **options):
            if name != "stepscope-window" or late:
                return start(self, name, target, **options)
            late.append(self)
            start(self, name, lambda: may_run.wait() and target())
            raise KeyboardInterrupt

        def train_step():
            with contextlib.suppress(KeyboardInterrupt):
                plain_step()

        def between_steps():
            if late and torch.autograd._profiler_enabled():
                may_run.set()
                late[0].join()

        threads.Thread.__init__ = start_and_interrupt
    """).started()
    assert job.outcome(job.ask(active=2))["kind"] == "failed"
    assert len(steps_in(job.capture(active=3))) == 3
