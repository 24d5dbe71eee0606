"""What the agent does to the job around it: patches, callbacks, wrappers, threads and signals."""

import ctypes
import functools
import gc
import itertools
import re
import sys
from collections import deque
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from harness import TESTS, TRAIN, Job, long, manifest_of, names, warm_python, write_config

from stepscope.job.backends import profile_hook
from stepscope.job.native.gate import Callbacks, Gate
from stepscope.job.native.machine_code import address_of
from stepscope.job.patching import patch
from stepscope.util import gc_hooks


def tagged(tag):
    return lambda applied: lambda: applied.original() + tag * applied.on


@pytest.mark.parametrize("order", list(itertools.permutations("abc")))
def test_patches_are_undone_in_any_order(order):
    owner, undo = SimpleNamespace(call=str), {tag: ExitStack() for tag in "abc"}
    for tag in "abc":
        patch(undo[tag], owner, "call", tagged(tag))
    for done, tag in enumerate(order, start=1):
        undo[tag].close()
        assert owner.call() == "".join(sorted(order[done:]))
    assert owner.call is str


@pytest.mark.parametrize("kind", [staticmethod, classmethod, functools.partialmethod])
def test_an_undone_patch_leaves_the_very_same_descriptor(kind):
    owner = type("Owner", (), {"call": (descriptor := kind(print))})
    with ExitStack() as undo:
        patch(undo, owner, "call", lambda applied: None)
    assert vars(owner)["call"] is descriptor


def test_a_patch_under_a_wrapper_of_the_jobs_goes_quiet():
    owner = SimpleNamespace(call=str)
    with ExitStack() as undo:
        patch(undo, owner, "call", tagged("ours"))
        ours = owner.call
        owner.call = lambda: ours() + "theirs"
    assert owner.call() == "theirs"


def test_a_refusal_to_leave_a_trace_is_no_failure(monkeypatch):
    def refuse(hook):
        refused.append(hook)
        raise RuntimeError("Cannot install a profile function while another is being installed")

    refused = []
    monkeypatch.setattr(profile_hook, "getprofile", object)
    monkeypatch.setattr(profile_hook, "setprofile", refuse)
    profile_hook.leave_trace()
    assert refused == [None]


def test_collections_are_timed_with_no_bytecode():
    total, spans, frames = SimpleNamespace(seconds=1.0), deque(), []
    with ExitStack() as undo:
        gc.collect()
        others, gc.callbacks[:] = gc.callbacks[:], []
        undo.callback(gc.callbacks.extend, others)
        gc_hooks.add_seconds(undo, total, "seconds")
        gc_hooks.keep_spans(undo, spans, 1_000_000)
        sys.setprofile(lambda frame, event, _: event == "call" and frames.append(frame))
        gc.collect(0), gc.collect()
        sys.setprofile(None)
    ((began, ended),) = spans
    assert frames == [] and total.seconds - 1 == pytest.approx((ended - began) / 1e9, abs=0.02)


def test_a_gate_counts_and_leads_nowhere_once_closed():
    gate, seen = Gate(), []
    end = ctypes.CFUNCTYPE(None, ctypes.c_long, ctypes.c_long)
    target = end(lambda *arguments: seen.append((arguments, gate.in_use)))
    gate.open(Callbacks(0, address_of(target)))
    for _ in range(2):
        for part in (gate.before, gate.through, gate.after):
            end(part.end)(1, 2)
        gate.close()
    assert seen == [((1, 2), True)] and not gate.in_use and gate.ranges_seen == 1


@pytest.mark.parametrize("close", ["auto", "stock"])
def test_a_step_inside_a_light_windows_own_range(tmp_path, guarded_heap, close):
    config = {"start_step": 3, "active": 1, "repeat": 6, "detail": "light", "close": close}
    write_config(tmp_path / "control", config)
    environ = {"STEPSCOPE_STEP": "torch.nn:Dropout.forward"}
    job = Job(tmp_path, [TRAIN, "last_step = 30"], environ, guarded_heap)
    assert job.wait() == 0 and len(job.traces()) == 6


def test_a_range_of_our_window_that_ends_under_the_jobs_profiler(tmp_path, guarded_heap):
    write_config(tmp_path / "control", {"start_step": 2, "active": 9})
    setup = """
last_step = 3
loop()
with torch.profiler.record_function("ours"):
    theirs = torch.profiler.profile()
    theirs.start()
theirs.stop()
"""
    job = Job(tmp_path, [TRAIN, setup], {}, guarded_heap)
    assert job.wait() == 0 and "ours" in names(job.traces()[0], "user_annotation")


def test_a_profile_hook_on_another_thread_stays(launch, unharmed):
    job = launch("""
        import threading
        calls, finished = [], threading.Event()
        def profiled():
            sys.setprofile(lambda *_: calls.append(1))
            while not finished.wait(0.01):
                pass
        threading.Thread(target=profiled, daemon=True).start()
    """).started()
    trace = job.capture(with_stack=True)
    assert "with_stack is ignored" in manifest_of(trace)["warnings"][0]
    before = job.value("len(calls)")
    job.until(lambda: job.value("len(calls)") > before)
    unharmed(job)


def test_an_optimizer_pickles_small_and_loads_without_stepscope(tmp_path):
    script = """
        import cloudpickle, torch
        class Mine(torch.optim.SGD):
            def step(self):
                return "stepped"
        optimizer = Mine([torch.ones(1)], 0.1)
        for _ in range(30):
            optimizer.step()
            copy = cloudpickle.dumps(optimizer)
            cloudpickle.loads(copy)
        open("copy", "wb").write(copy)
    """
    warm_python(script, cwd=tmp_path, PROF_CONFIG_PATH="control")
    assert (tmp_path / "copy").stat().st_size < 8000
    assert '"step": 30' in next(tmp_path.glob("control/status/*.json")).read_text()
    load = "import pickle, sys; sys.modules['stepscope'] = None\n"
    load += "print(pickle.load(open('copy', 'rb')).step())"
    assert warm_python(load, cwd=tmp_path).stdout == "stepped\n"


def test_freeing_an_optimizer_runs_none_of_our_bytecode(job):
    job.do("""
        import gc
        spare, files = type("Spare", (torch.optim.SGD,), {})([torch.ones(1)], 0.1), []
        gc.collect()
        spare, kept = None, spare
        sys.setprofile(lambda frame, event, _: event == "call" and files.append(frame.f_code))
        del kept
        gc.collect()
        sys.setprofile(None)
    """)
    assert job.value("[code.co_name for code in files]") == []


def test_a_child_that_was_forked_in_a_window_can_profile_itself(launch, unharmed):
    job = launch("""
        import faults
        def fork():
            if (child := os.fork()) == 0:
                with torch.profiler.profile() as theirs:
                    torch.ones(2).cos()
                os._exit(7 * ("aten::cos" in {event.name for event in theirs.events()}))
            print(f"child {os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])}", flush=True)
        between_steps = faults.once_in("recording", fork, 0)
    """).started()
    job.capture(active=3, with_stack=True)
    assert "child 7" in job.output and "no active profiling session" not in job.output
    unharmed(job)


@pytest.mark.parametrize(
    ("action", "options"),
    [
        ("raise", '{"close": "stock"}'),
        long("raise", '{"with_stack": true}'),
        long("profile", '{"close": "stock"}'),
        long("profile", '{"with_stack": true}'),
    ],
)
def test_a_signal_at_every_point_of_opening_and_closing(tmp_path, guarded_heap, action, options):
    job = Job(tmp_path, [TESTS / "jobs/interrupted.py", action, options], {}, guarded_heap)
    assert job.wait() == 0, job.output[-3000:]
    assert int((tmp_path / "points").read_text()) > 150
    assert not re.findall(r".*(?:no active|failed|switched off).*", job.output)


def test_the_job_finds_no_thread_or_callback_of_ours(launch, unharmed):
    job = launch("import gc, signal, threading; gc.callbacks.append(theirs := slice)").started()
    job.capture()
    assert job.value("threading.active_count()") == 1 and job.value("gc.callbacks.pop() is theirs")
    job.do("""
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(0.2)
        signal.sigwait([signal.SIGTERM])
    """)
    unharmed(job)


@pytest.mark.long
def test_compiling_and_swapping_in_a_child_during_a_window_with_stacks(launch, unharmed):
    job = launch("""
        import faults
        def act():
            torch.overrides.get_testing_overrides()
            first = torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
            first, second = first.cos(), first.sin()
            first + second
            if (child := os.fork()) == 0:
                getattr(torch.utils, "swap_tensors", max)(first, second)
                os._exit(7)
            print(f"child {os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])}", flush=True)
        between_steps = faults.once_in("recording", act, 0)
    """).started()
    job.capture(active=3, with_stack=True, record_shapes=True)
    assert "child 7" in job.output
    unharmed(job)


def test_a_window_with_cprofile_loses_no_signal(launch, unharmed):
    job = launch("""
        import faults, signal
        def interrupt(*_):
            raise KeyboardInterrupt
        signal.signal(signal.SIGALRM, interrupt)
        big = torch.ones(1500, 1500)
        def interrupted():
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.005)
                (big @ big).trace()  # cProfile meets it for the first time, with a signal pending.
                time.sleep(1)
            except KeyboardInterrupt:
                print("caught", flush=True)
        between_steps = faults.once_in("recording", interrupted, 0)
    """).started()
    job.capture(active=3, cprofile=True)
    assert "caught" in job.output
    unharmed(job)


def test_the_profiler_is_stopped_when_a_collector_fails_before_that(launch, unharmed):
    job = launch().started()
    job.do("""
        import faults
        from stepscope.job.capture.collectors import CProfileCollector
        faults.fail_once(CProfileCollector, "stop", after_working=True)
    """)
    assert "planted in stop" in manifest_of(job.capture())["warnings"][0]
    assert not job.value("torch.autograd._profiler_enabled()")
    unharmed(job)
