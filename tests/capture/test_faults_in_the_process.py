"""Back ends that fail, forks, threads, and the job's own profiler."""

import pytest
from close_paths import BOTH_PATHS, FAST_PATH_FIRST, NEEDS_FAST
from harness import load_trace, manifest_of, names, steps_in


@BOTH_PATHS
def test_a_back_end_that_raises(launch, unharmed, close):
    job = launch("import faults", STEPSCOPE_CLOSE=close).started()
    for stage in ("prepare", "enable", "step", "stop", "export"):
        job.do(f"faults.break_backend({stage!r})")
        outcome = job.outcome(job.ask(with_stack=True))
        assert outcome["kind"] == "failed" and "planted in" in outcome["message"], stage
        assert outcome["message"] in job.log
        assert not job.value("torch.autograd._profiler_enabled() or bool(sys.getprofile())")
        assert len(steps_in(job.capture())) == 1, stage
    unharmed(job)


@NEEDS_FAST
def test_a_cxx_exception_in_the_fast_close_switches_to_the_stock_one(launch, unharmed):
    job = launch(STEPSCOPE_CLOSE="fast").started()
    # torch throws when a result is saved twice.
    job.do("""
        from stepscope.job.native import fast_close
        library = fast_close._library()
        save = library.save
        library.save = lambda *arguments: (save(*arguments), save(*arguments))
    """)
    assert "torch threw a C++ exception" in job.outcome(job.ask())["message"]
    close = manifest_of(job.capture())["close"]
    assert close == {"path": "stock", "reason": "an earlier close failed inside torch"}
    unharmed(job)


FORKS = """
import faults

def report(batch):
    recording = torch.autograd.profiler._is_profiler_enabled or sys.getprofile() is not None
    return torch.ones(2).sum().item(), recording

def fork():
    loader = torch.utils.data.DataLoader(
        [0, 1], num_workers=2, collate_fn=report, generator=torch.Generator(),
        multiprocessing_context="fork",
    )
    assert list(loader) == [(2, False)] * 2
    if (child := os.fork()) == 0:
        faults.busy()
        sys.exit(7)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    print("forked", flush=True)
"""


@FAST_PATH_FIRST
def test_forks_during_a_window_and_a_close(launch, unharmed, close):
    job = launch(FORKS, STEPSCOPE_CLOSE=close).started()
    for count, phase in enumerate(["warm-up", "recording", "writing"], start=1):
        job.do(f"between_steps = faults.once_in({phase!r}, fork)")
        assert len(steps_in(job.capture(warmup=1, active=3, with_stack=True))) == 3
        job.until(lambda count=count: job.output.count("forked") == count)
    assert len(job.statuses()) == 1
    unharmed(job)


THEIRS = """
import faults, threading

def profile():
    with torch.profiler.profile() as theirs:
        torch.ones(2).cos()
    assert "aten::cos" in {event.name for event in theirs.events()}
    print("theirs worked", flush=True)

def on_a_thread():
    threading.Thread(target=profile).start()
"""


@BOTH_PATHS
def test_the_jobs_own_profiler_comes_first(launch, unharmed, close):
    job = launch(THEIRS, STEPSCOPE_CLOSE=close).started()
    cases = [("recording", "profile"), ("writing", "profile"), ("recording", "on_a_thread")]
    for count, (phase, action) in enumerate(cases, start=1):
        job.do(f"between_steps = faults.once_in({phase!r}, {action})")
        manifest = manifest_of(job.capture(active=3 if phase == "writing" else 200))
        assert manifest["reason"] == (
            None if phase == "writing" else "the job started its own profiler"
        )
        job.until(lambda count=count: job.output.count("theirs worked") == count)

    job.do("""
        between_steps = lambda: None
        schedule = torch.profiler.schedule(wait=0, warmup=1, active=5)
        theirs = torch.profiler.profile(schedule=schedule)
        theirs.start()
    """)
    request = job.ask()
    assert "the job's own profiler is running" in job.outcome(request, ["delayed"])["message"]
    job.do("theirs.step(); torch.ones(2).sin(); theirs.stop()")
    assert job.value("'aten::sin' in {event.name for event in theirs.events()}")
    assert steps_in(job.trace(request))
    unharmed(job)


@FAST_PATH_FIRST
def test_other_threads_run_operators_during_windows_and_closes(launch, unharmed, close):
    setup = """
        import faults, threading
        finished = threading.Event()
        def churn():
            while not finished.wait(0.005):
                with torch.profiler.record_function("other"):
                    faults.busy(50)
        threads = [threading.Thread(target=churn) for _ in range(3)]
        [thread.start() for thread in threads]
        try:
            loop()
        finally:
            finished.set()
    """
    job = launch(setup, STEPSCOPE_CLOSE=close).started()
    request = job.ask(active=2, repeat=6, with_stack=True, profile_memory=True)
    job.until(lambda: len(job.traces()) == 6 or job.outcome(request)["kind"] == "failed")
    assert all(len(steps_in(trace)) == 2 for trace in job.traces())
    assert "failed" not in job.log
    unharmed(job)


ON_A_THREAD = """
import threading
thread = threading.Thread(target=loop)
thread.start()
thread.join()
"""


@BOTH_PATHS
def test_steps_on_another_thread_than_made_the_optimizer(launch, unharmed, close):
    job = launch(ON_A_THREAD + "last_step = 50_000", STEPSCOPE_CLOSE=close).started()
    assert "aten::addmm" in names(job.capture(with_stack=True), "cpu_op")
    request = job.ask(active=10**6)
    job.outcome(request, ["opened"])
    job.do("last_step = 0")
    assert manifest_of(job.trace(request))["reason"] == "the training thread ended"
    unharmed(job)


def test_steps_that_move_between_threads(launch, unharmed):
    job = launch("""
        from concurrent.futures import ThreadPoolExecutor
        pools, plain_step = [ThreadPoolExecutor(1), ThreadPoolExecutor(1)], train_step
        train_step = lambda: pools[step % 2].submit(plain_step).result()
    """).started()
    assert "moved to another thread" in manifest_of(job.capture(active=9))["reason"]
    job.do("train_step = plain_step")
    unharmed(job)


@BOTH_PATHS
def test_a_range_that_outlives_its_window_is_ended_with_it(launch, unharmed, close):
    job = launch("import faults", STEPSCOPE_CLOSE=close).started()
    job.do("""
        epoch = torch.profiler.record_function("epoch")
        between_steps = faults.once_in("recording", epoch.__enter__)
    """)
    events = load_trace(job.capture(active=2))["traceEvents"]
    ends = {e["name"]: e["ts"] + e["dur"] for e in events if e.get("cat") == "user_annotation"}
    assert ends.pop("epoch") == pytest.approx(max(ends.values()), abs=0.01, rel=0)
    job.do("between_steps = faults.once_in('recording', lambda: epoch.__exit__(None, None, None))")
    unharmed(job)


@pytest.mark.parametrize("after_working", [False, True])
def test_a_stop_that_raises_leaves_kineto_free(launch, unharmed, after_working):
    job = launch(THEIRS, STEPSCOPE_CLOSE="stock").started()
    job.do(f"""
        import inspect
        native_stop = inspect.unwrap(torch._C._autograd._disable_profiler)
        hooked = torch._C._autograd._disable_profiler
        def failing_stop():
            torch._C._autograd._disable_profiler = hooked
            if {after_working}:
                native_stop()
            else:
                from stepscope.job.native.gate import SmartPointer, _library
                _library().set_node(SmartPointer())  # torch has taken the state off by then.
            raise RuntimeError("planted")
        torch._C._autograd._disable_profiler = failing_stop
    """)
    assert "planted" in job.outcome(job.ask())["message"]
    job.do("profile()")
    unharmed(job)
