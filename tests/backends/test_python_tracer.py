"""Windows with stacks, in jobs that the vendors' Python tracers would crash if left alone."""

import pytest
from harness import manifest_of

on_both = pytest.mark.parametrize("launcher", ["launch", "on_npu"])


def traced_text(trace):
    names = trace / "FRAMEWORK/torch.python_tracer_hash" if trace.is_dir() else trace
    return names.read_bytes()


@pytest.mark.thorough
@on_both
def test_the_tracer_uses_python_only_as_the_thread_that_holds_the_gil(request, launcher):
    """Python's debug allocator aborts at once where the usual one is corrupted now and then."""
    job = request.getfixturevalue(launcher)(cold=True, PYTHONMALLOC="debug").started()
    for warmup in (0, 1):
        assert b"train_step" in traced_text(job.capture(active=2, warmup=warmup, with_stack=True))
        assert job.value("__import__('sys').getprofile() is None")
    job.finish()


@on_both
def test_a_signal_does_not_abort_a_window_with_stacks(request, launcher, unharmed):
    job = request.getfixturevalue(launcher)("""
        import faults, signal
        def interrupt(*_):
            raise KeyboardInterrupt
        signal.signal(signal.SIGALRM, interrupt)
        many = torch.optim.SGD([torch.nn.Parameter(torch.ones(1)) for _ in range(30_000)], 0.1)
        optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
        big = torch.ones(1500, 1500)
        def call_builtins():
            while True:
                len("")
        def interrupted():
            # The tracer meets the first two for the first time, with a signal pending or near.
            calls = lambda: (big @ big).trace(), many._optimizer_step_code, *[call_builtins] * 20
            for call in calls:
                try:
                    signal.setitimer(signal.ITIMER_REAL, 0.005)
                    call()
                    time.sleep(9)
                except KeyboardInterrupt:
                    print("caught", flush=True)
        between_steps = faults.once_in("recording", interrupted, 0)
    """).started()
    trace = job.capture(active=3, with_stack=True, record_shapes=True, profile_memory=True)
    assert b"call_builtins" in traced_text(trace) and job.output.count("caught") == 22
    # The stand-in for CANN computes no loss to compare.
    job.finish() if launcher == "on_npu" else unharmed(job)


@pytest.mark.thorough
@on_both
def test_a_thread_may_end_while_an_audit_hook_runs(request, launcher):
    """The debug allocator overwrites the state of a thread that has ended."""
    setup = """
        import sys, threading
        waiting = []
        def between_steps():
            if not waiting:
                waiting.append(go := threading.Event())
                threading.Thread(target=go.wait, daemon=True).start()
        def audit(event, arguments):
            if event == "sys.setprofile" and waiting:
                waiting.pop().set()
                time.sleep(0.05)
        sys.addaudithook(audit)
    """
    job = request.getfixturevalue(launcher)(setup, cold=True, PYTHONMALLOC="debug").started()
    for limits in ({"active": 2}, {"active": 2}, {"active": 10**6, "max_window_s": 0.2}):
        assert b"train_step" in traced_text(job.capture(with_stack=True, **limits))
        assert job.value("sys.getprofile() is None")
    job.finish()


def test_a_window_that_traces_all_threads_ends_before_an_audit_hook_is_added(launch):
    job = launch("""
        import faults
        events = []
        def add():
            sys.addaudithook(lambda event, _: event == "sys.setprofile" and events.append(event))
        between_steps = faults.once_in("recording", add, 0)
    """).started()
    trace = job.capture(active=20, with_stack=True)
    reaches_all = job.value("torch.__version__ >= (2, 12) and sys.version_info < (3, 14)")
    assert manifest_of(trace)["partial"] == reaches_all
    assert not reaches_all or job.value("events") == []
    job.finish()


@pytest.mark.parametrize("with_stack", [False, True])
def test_the_jobs_profiler_on_a_thread_that_training_waits_for(on_npu, with_stack):
    """torch_npu cannot stop ours from there, so both run at once."""
    job = on_npu(f"""
        import faults, threading
        from stepscope.job.capture import runner
        runner._MAKE_WAY_S = 0.2
        def profile():
            with torch_npu.profiler.profile(with_stack={with_stack}):
                torch.ones(2).cos()
        def wait_for_it():
            (thread := threading.Thread(target=profile)).start()
            thread.join()
        between_steps = faults.once_in("recording", wait_for_it, 0)
    """).started()
    assert job.outcome(job.ask(active=4, with_stack=True))["kind"] == "failed"
    assert job.value("sys.getprofile() is None")
    job.finish()
