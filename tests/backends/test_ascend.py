"""Windows on the real torch_npu, over a stand-in for CANN. No NPU is used."""

import json
import os
import re
import subprocess
import sys

import pytest
from harness import cli, long, manifest_of, steps_in, warm_python
from npu_harness import npu_parent, npu_release, npu_variables

from stepscope.analysis import analyse
from stepscope.analysis.read import sources

EVERY_OPTION = {
    "profiler_level": "Level1",
    "aic_metrics": "Memory",
    "l2_cache": True,
    "op_attr": True,
    "record_op_args": True,
    "mstx": True,
    "sys_io": True,
    "sys_interconnection": True,
    "data_simplification": False,
    "gc_detect_threshold": 2,
    "export_type": ["db"],
    "host_sys": ["cpu"],
    "mstx_domain_include": ["default"],
}
PROFILER_CALLS = "[cann.count(f'aclprof{name}') for name in ('Init', 'Start', 'Stop', 'Finalize')]"


def marks(result):
    """Gives the mstx ranges that have reached CANN."""
    rows = next(result.glob("PROF_*/device_0/data/tasks")).read_text().splitlines()
    return [row.split("\t")[-1] for row in rows if "\tmstx\t" in row]


@pytest.mark.long
def test_one_window_with_every_option(on_npu):
    job = on_npu().started()
    # The oldest wheel asks the toolkit before it accepts db.
    options = EVERY_OPTION | ({"export_type": "text"} if npu_release() == (2, 1) else {})
    result = job.capture(warmup=2, active=2, metadata={"a": [1]}, experimental_config=options)
    manifest = manifest_of(result)
    first = manifest["first_step"]

    assert (manifest["backend"], manifest["activities"]) == ("ascend", ["CPU", "NPU"])
    assert result.name.endswith("_ascend_pt") and first == manifest["planned_step"] + 2
    assert job.value(PROFILER_CALLS) == [1, 1, 1, 1]
    assert marks(result) == [f"step {first}", f"step {first + 1}"]
    assert json.loads((result / "profiler_metadata.json").read_text())["a"] == [1]
    given = json.loads((result / "profiler_info.json").read_text())["config"]["experimental_config"]
    assert given["_aic_metrics"] == "ACL_AICORE_MEMORY_BANDWIDTH"
    if npu_release() == (2, 1):
        assert given["_msprof_tx"] and "sys_io, sys_interconnection, host_sys" in job.log
    else:
        for name in EVERY_OPTION.keys() - {"aic_metrics"}:
            assert given.get(f"_{name}", given.get(name)) == EVERY_OPTION[name], name
    assert (result.with_name(f"{result.name}_op_args") / "Add.json").exists()
    assert sources.find(result.parent).sources == [result]

    # torch_npu has stood down: it has no monitor process, yet children keep the variable.
    assert job.value("__import__('multiprocessing').active_children()") == []
    assert job.value("os.environ['PROF_CONFIG_PATH']") == str(job.control)
    job.finish()
    assert "[ERROR]" not in job.output


@pytest.mark.thorough
def test_a_dropped_config_gives_its_steps_parsed_and_reported(on_npu):
    job = on_npu(cold=True).started()
    # The watch's own events must stay out of the window, which outlasts its next reading of them.
    job.until(lambda: job.status()["step"] > 20)
    job.do("pause = 0.4")
    request = job.ask(active=4, analyse=True)
    result = job.trace(request)
    assert job.outcome(request)["flaw"] is None
    trace = (result / "ASCEND_PROFILER_OUTPUT/trace_view.json").read_text()
    assert "Event::" not in trace and "aclrtSynchronizeEvent" not in trace
    report, first = analyse(result.parent), manifest_of(result)["first_step"]
    (digest,) = report.ranks
    assert [step.step for step in digest.steps] == [*range(first, first + 4)]
    assert digest.device.kernels > 20 and digest.phase_us("backward")
    assert not any("earlier release" in note for note in report.notes)


@pytest.mark.thorough
def test_torch_npu_would_arm_itself_without_us(tmp_path):
    # By exit code, since its monitor process writes into the middle of our lines.
    armed = "torch_npu.profiler.dynamic_profile._DynamicProfile().repeat_init"
    code = f"import torch_npu; raise SystemExit(7 if {armed} else 0)"
    options = {"PROF_CONFIG_PATH": tmp_path, "parent": npu_parent, **npu_variables()}
    assert warm_python(code, check=False, STEPSCOPE_DISABLE=1, **options).returncode == 7
    assert warm_python(code, check=False, **options).returncode == 0


@pytest.mark.long
def test_a_script_that_calls_dynamic_profile_itself_gets_one_window(on_npu):
    setup = "dp = torch_npu.profiler.dynamic_profile; dp.init('control'); between_steps = dp.step"
    job = on_npu(setup).started()
    job.capture()
    assert job.value(PROFILER_CALLS) == [1, 1, 1, 1]


def test_a_light_window_a_cut_in_the_warm_up_and_the_end_of_the_job(on_npu):
    job = on_npu().started()
    assert job.outcome(job.ask(warmup=10**6, max_window_s=0.2))["kind"] == "failed"
    phases = {"Forward#Sequential", "Backward", "Optimizer.step#Adam.step"}
    assert phases <= set(marks(job.capture(detail="light")))
    request = job.ask(active=10**6)
    job.outcome(request, ["opened"])
    job.finish()
    assert manifest_of(job.trace(request))["partial"] and "Incorrect schedule" not in job.output


@pytest.mark.thorough
def test_a_start_that_fails_is_no_saved_window_and_spoils_no_later_one(on_npu):
    job = on_npu().started()
    # torch_npu logs this error, and goes on.
    job.do("""
        from failing import fail_once
        fail_once(torch_npu.profiler.profiler_interface, "_get_syscnt_enable")
    """)
    outcome = job.outcome(job.ask(active=2))
    assert outcome["kind"] == "failed" and "planted" in outcome["message"]
    # Of this one, it does not even tell its Python side.
    job.do("cann.fail('aclprofStart', times=2)")
    assert job.outcome(job.ask(detail="light"))["kind"] == "failed"
    request = job.ask(active=2, analyse=True)
    assert job.outcome(request)["flaw"].startswith("no device events")
    report = cli("report", job.trace(request).parent, "--full").stdout
    assert "earlier release" not in report and "a capture with" not in report
    assert any(job.capture().glob("PROF_*/device_0"))


@pytest.mark.parametrize("async_mode", [False, long(True)])
def test_a_failed_parse_gives_the_vendors_reason_and_loses_nothing(on_npu, async_mode):
    job = on_npu(PATH=os.environ["PATH"]).started()
    request = job.ask(analyse=True, async_mode=async_mode)
    result = job.trace(request)
    job.until(lambda: re.search("(?i)export CANN", job.log))
    assert ("not parsed" in (job.outcome(request)["flaw"] or "")) != async_mode
    assert any(result.glob("PROF_*/device_0/data/*"))


@pytest.mark.parametrize(
    ("folder", "umask"), [long("plain", 0o022), ("me@corp/lr=1e-3,a+b", 0o002)]
)
@pytest.mark.thorough
def test_capture_ends_with_a_report(on_npu, tmp_path, monkeypatch, folder, umask):
    """Older wheels refuse such a path, and folders that others may write to."""
    monkeypatch.setenv("STEPSCOPE_LOCAL_DIR", str(tmp_path / folder / "local"))
    job = on_npu(f"os.umask({umask})").started()
    job.outcome(job.ask(start_step=0, prof_dir=folder))
    done = cli("capture", job.control, "--steps", 1, "--full")
    assert done.returncode == 0 and "torch_npu is parsing" in done.stderr, done.stderr
    assert "records all these" not in done.stdout
    assert "aclnnAddmm" in done.stdout
    (result,) = tmp_path.rglob("*_ascend_pt")
    assert result.parents[1] == tmp_path / folder


@pytest.mark.long
def test_huaweis_parser_reads_a_result_that_we_did_not_parse(on_npu):
    job = on_npu().started()
    result = job.capture(active=2)
    code = f"from torch_npu.profiler.profiler import analyse; analyse({str(result)!r})"
    python = os.environ.get("JOB_PYTHON", sys.executable)
    subprocess.run([python, "-c", code], env=os.environ | npu_variables(), check=True)
    assert len(analyse(result).ranks[0].steps) == 2


def test_a_profiler_that_the_job_built_earlier_keeps_its_folder(on_npu):
    job = on_npu("""
        api = torch_npu.profiler
        theirs = api.profile(
            schedule=api.schedule(wait=0, warmup=0, active=1, repeat=1, skip_first=1),
            on_trace_ready=api.tensorboard_trace_handler("theirs", analyse_flag=False),
        )
        theirs.start()
    """).started()
    job.capture()
    job.do("theirs.step(); theirs.step(); theirs.stop()")
    assert any(job.folder.glob("theirs/*_ascend_pt/PROF_*"))


@pytest.mark.parametrize("variable", ["PROFILING_MODE", long("PROFILER_SAMPLECONFIG")])
def test_under_msprof_the_failure_names_the_cause(on_npu, variable):
    job = on_npu(**{variable: "dynamic"}).started()
    assert variable in job.outcome(job.ask())["message"]


def test_a_cpu_window_after_transfer_to_npu(launch):
    setup = "import torch_npu\n"
    setup += "torch.profiler.ProfilerActivity.CPU = torch_npu.profiler.ProfilerActivity.CPU\n"
    # This optimizer would initialise the device, to see whether a graph is being captured.
    setup += "optimizer = torch.optim.SGD(model.parameters(), 0.01, foreach=False)"
    job = launch(setup, parent=npu_parent, **npu_variables()).started()
    assert len(steps_in(job.capture(active=2))) == 2


def test_a_receive_that_is_posted_ahead_holds_up_neither_the_step_nor_the_exit(on_npu):
    setup = """
        import faults
        def post():
            cann.hold(True)
            time.sleep(2)
            cann.hold(False)
        between_steps = faults.once_in("recording", post, 0)
    """
    job = on_npu(setup, STEPSCOPE_EXIT_WAIT=1).started()
    assert "max_window_s" in manifest_of(job.capture(active=99, max_window_s=0.3))["reason"]
    job.outcome(job.ask(active=10**6), ["opened"])
    # torch_npu's own exit handler waits for the device, with or without us.
    job.do("cann.hold(True); sys.exit(6)", wait=False)
    job.until(lambda: "could not be stopped safely" in job.output)


@pytest.mark.parametrize("config", [None, long({"detail": "light", "active": 10**6})])
def test_a_failed_launch_that_we_meet_first_still_ends_the_job(on_npu, config):
    job = on_npu().started()
    if config:
        job.outcome(job.ask(**config), ["opened"])
    # The job makes no call of its own from then on, so only ours can meet the error.
    fail = "optimizer.zero_grad(); train_step = optimizer.step; cann.fail('aclnn'); batch + 1"
    job.do(fail, wait=False)
    assert job.process.wait(60) == 1 and "RuntimeError: The Inner error" in job.output


def test_a_device_that_fails_in_a_window_does_not_stay_profiled(on_npu):
    if npu_release() < (2, 13):
        pytest.skip("this torch_npu waits for the device inside its native stop")
    job = on_npu("""
        import faults
        fail = lambda: cann.fail("aclrtSynchronizeDevice", times=cann.ALWAYS)
        between_steps = faults.once_in("recording", fail, 0)
    """).started()
    assert "the device has failed" in manifest_of(job.capture(active=3))["warnings"][0]
    assert job.value(PROFILER_CALLS) == [1, 1, 1, 1]


def test_a_device_that_never_idles_between_steps_hangs_neither_end_of_a_window(on_npu):
    job = on_npu("""
        import faults, stepscope.job.capture.window
        stepscope.job.capture.window._DEVICE_FINISHES_WITHIN_S = 0.3
        between_steps = faults.once_in("recording", lambda: cann.hold(True), 0)
    """).started()
    request = job.ask(active=3)
    job.until(lambda: "the window stays open" in job.output)
    job.do("cann.hold(False)")
    assert "the last step also holds" in manifest_of(job.trace(request))["warnings"][0]
    job.do("cann.hold(True)")
    assert "posted ahead" in job.outcome(job.ask(active=2), ["failed"])["message"]
    assert job.value(PROFILER_CALLS) == [1, 1, 1, 1]


@pytest.mark.thorough
def test_two_ranks_record_the_same_steps_with_their_collectives(on_npu):
    job = on_npu(ranks=2)
    job.until(lambda: len(job.statuses()) == 2)
    assert "hcom_allReduce" in cli("capture", job.control, "--steps", 2, "--full").stdout
    first, second = analyse(next(job.folder.rglob("*_ascend_pt")).parent).ranks
    assert [step.step for step in first.steps] == [step.step for step in second.steps]
    assert len(first.steps) == 2
