import os
import re
import subprocess
import sys

import pytest
from harness import ROOT, load_trace, long, manifest_of, names, steps_in, warm_python
from npu_harness import npu_parent, npu_variables

from stepscope import Profile
from stepscope.analysis import analyse

LOOP = """
import torch, stepscope
profile, timers = stepscope.Profile({}), stepscope.Timers()
for step in range(6):
    profile.start()
    with timers(f"step {{step}}"):
        torch.ones(2, 3).sum()
    profile.end()
    print("finished", step)
"""


def run(folder, arguments, before="", after="", **options):
    return warm_python(before + LOOP.format(arguments) + after, cwd=folder, **options)


def test_it_captures_one_step_and_exits(tmp_path):
    done = run(tmp_path, "2, profile_type='TORCH'")
    (trace,) = (tmp_path / "npu_profiling").iterdir()
    assert re.fullmatch(r"torch_prof_\d{14}\.json", trace.name) and str(trace) in done.stderr
    assert sorted(names(trace, "user_annotation")) == ["ProfilerStep#2", "step 2"]
    assert done.stdout.split()[-1] == "1"
    sums = [e for e in load_trace(trace)["traceEvents"] if e.get("name") == "aten::sum"]
    assert sums[0]["args"]["Input Dims"][0] == [2, 3]


def test_it_can_train_on_and_overwrites_nothing(tmp_path):
    frozen = "import time; time.time = lambda: 1e9\n"
    switches = (
        "enabled use_cuda record_shapes with_flops profile_memory with_stack use_kineto use_cpu"
    )
    every = ", ".join(f"{name}=True" for name in [*switches.split(), "use_npu_simple"])
    for _ in range(2):
        done = run(tmp_path, f"0, 'out', 'TORCH', exit_after=False, {every}", frozen)
    first, second = (tmp_path / "out").iterdir()
    assert done.stdout.split()[-1] == "5" and steps_in(first) == steps_in(second) == [0]
    assert names(first, "python_function") and names(first, "cpu_instant_event")


@pytest.mark.parametrize("arguments", ["1", "1, profile_type='TORCH', enabled=False"])
def test_switched_off_it_does_nothing(tmp_path, arguments):
    done = run(tmp_path, arguments)
    assert done.stdout.split()[-1] == "5" and not list(tmp_path.iterdir())


def test_it_can_count_from_1_as_torch_npu_does(tmp_path):
    run(tmp_path, "2, 'out', 'TORCH', count_from=1")
    (trace,) = (tmp_path / "out").iterdir()
    assert sorted(names(trace, "user_annotation")) == ["ProfilerStep#2", "step 1"]
    with pytest.raises(ValueError, match="whole number from 1"):
        Profile(0, count_from=1)


def test_a_step_that_never_comes_is_reported(tmp_path):
    assert "ended after 6 steps" in run(tmp_path, "6, profile_type='TORCH'").stderr


def test_a_job_that_dies_in_the_step_keeps_its_error_and_its_trace(tmp_path):
    done = run(tmp_path, "6, '.', 'TORCH'", after="profile.start()\n1 / 0", check=False)
    assert done.returncode == 1 and "ZeroDivisionError" in done.stderr
    assert steps_in(next(tmp_path.glob("torch_prof_*"))) == [6]


def test_one_per_process_and_paired_calls(monkeypatch, capfd):
    monkeypatch.setattr(Profile, "_only", None)
    profile = Profile(start_step=3)
    assert Profile() is profile and not capfd.readouterr().err
    assert Profile(start_step=4) is profile and "first one's arguments" in capfd.readouterr().err
    with pytest.raises(RuntimeError, match="no start"):
        profile.end()
    profile.start()
    with pytest.raises(RuntimeError, match="twice"):
        profile.start()


@pytest.mark.parametrize(
    "arguments, named",
    [
        ({"profile_type": "GE"}, "'GE'"),
        (
            {"profile_type": "TORCH", "with_stacks": True},
            'with_stacks.. Did you mean "with_stack"',
        ),
        ({"profile_type": "TORCH", "schedule": None}, "'schedule'"),
        ({"profile_type": "ASCEND_PROFILER", "with_flops": True}, "'with_flops'"),
        ({"profile_type": "ASCEND_PROFILER"}, "needs torch_npu"),
        ({"profile_type": "TORCH", "save_path": __file__ + "/below"}, "py/below"),
        ({"profile_type": "TORCH", "save_path": None}, "save_path 'None'"),
        ({"start_step": -1}, "start_step is -1"),
    ],
)
def test_refusals_name_the_cause(monkeypatch, arguments, named):
    monkeypatch.setattr(Profile, "_only", None)
    with pytest.raises(ValueError, match=named):
        Profile(**arguments)
    assert Profile._only is None


def test_it_waits_for_the_jobs_own_profiler(tmp_path):
    before = "import torch\ntheirs = torch.profiler.profile()\ntheirs.start()\n"
    after = "theirs.stop()\nassert theirs.events()\nprofile.start()\nprofile.end()"
    assert "another profiler" in run(tmp_path, "2, '.', 'TORCH'", before, after).stderr
    assert steps_in(next(tmp_path.glob("torch_prof_*"))) == [6]


def test_it_never_collides_with_the_agent(job, unharmed):
    request = job.ask(active=100_000)
    job.until_state("recording")
    job.do("""
        import stepscope
        from stepscope.job.agent import lifecycle
        profile = stepscope.Profile(0, "shot", "TORCH", exit_after=False)
        profile.start()
        train_step()
    """)
    assert manifest_of(job.trace(request))["partial"]

    request = job.ask(active=2)
    job.until(lambda: "own profiler" in job.log.rpartition(request)[2], "the request to wait")
    job.do("profile.end()")
    assert len(steps_in(job.trace(request))) == 2
    assert "aten::addmm" in names(next(job.folder.glob("shot/*")), "cpu_op")
    unharmed(job)


@pytest.mark.parametrize(
    "schedule, last", [("None", "1"), long("torch_npu.profiler.schedule(wait=1, active=2)", "3")]
)
def test_on_ascend(tmp_path, schedule, last):
    arguments = f"2, 'out', 'ASCEND_PROFILER', schedule={schedule}"
    before = "import torch, torch_npu; torch.set_default_device('npu')"
    done = run(tmp_path, arguments, before, parent=npu_parent, **npu_variables())
    assert re.findall(r"finished (\d)", done.stdout)[-1] == last
    (result,) = tmp_path.glob("out/*_ascend_pt")
    assert '"Level2"' in (result / "profiler_info.json").read_text()
    assert analyse(result).ranks[0].device.kernels


@pytest.mark.long
def test_with_stacks_on_ascend_under_the_debug_allocator(tmp_path):
    before = """
import threading, time, torch, torch_npu
torch.set_default_device("npu")
threading.Thread(target=time.sleep, args=[999], daemon=True).start()
"""
    code = before + LOOP.format("2, 'out', 'ASCEND_PROFILER', exit_after=False, with_stack=True")
    environ = os.environ | npu_variables() | {"PYTHONMALLOC": "debug"}
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=environ, check=True)
    (traced,) = tmp_path.glob("out/*_ascend_pt/FRAMEWORK/torch.python_tracer_hash")
    assert b"timers.py" in traced.read_bytes()


def test_the_example(tmp_path):
    warm_python((ROOT / "examples/one_shot.py").read_text(), cwd=tmp_path)
    assert [step.step for step in analyse(tmp_path / "profiles").ranks[0].steps] == [10]
