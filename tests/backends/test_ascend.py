"""The real torch_npu wheels' Python layer, over a double of the native one. No NPU is used."""

import json

import pytest
from harness import (
    TESTS,
    cli,
    long,
    manifest_of,
    on_npu,
    shared_data,
    steps_in,
    vendor_wheel,
    warm_python,
    write_config,
)

from stepscope.analysis.readers import sources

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


def native_calls(job):
    return job.value("[(n, t, str(a[0]) if a else '') for n, t, a in npu_native.calls]")


@pytest.mark.parametrize("version", ["2.1.0.post8", "2.7.1", "2.13.0"])
def test_one_window_with_every_option(launch, version):
    job = launch(on_npu(version)).started()
    # The oldest wheel asks the CANN toolkit before it accepts db.
    options = EVERY_OPTION | ({"export_type": "text"} if version == "2.1.0.post8" else {})
    result = job.capture(warmup=2, active=2, metadata={"a": [1]}, experimental_config=options)
    manifest, calls = manifest_of(result), native_calls(job)
    first = manifest["first_step"]

    assert (manifest["backend"], manifest["activities"]) == ("ascend", ["CPU", "NPU"])
    assert result.name.endswith("_ascend_pt") and first == manifest["planned_step"] + 2
    driven = [name for name, _, _ in calls if name in ("init", "start", "stop", "finalize")]
    assert driven == ["init", "start", "stop", "finalize"]
    assert [text for name, _, text in calls if name == "range_start"] == [
        f"step {first}",
        f"step {first + 1}",
    ]
    assert sum(name == "range_end" for name, _, _ in calls) == 2
    assert json.loads((result / "profiler_metadata.json").read_text())["a"] == [1]
    given = json.loads((result / "profiler_info.json").read_text())["config"]["experimental_config"]
    assert (given["_profiler_level"], given["_aic_metrics"]) == (
        "Level1",
        "ACL_AICORE_MEMORY_BANDWIDTH",
    )
    if version == "2.1.0.post8":
        assert given["_msprof_tx"] and "sys_io, sys_interconnection, host_sys" in job.log
    else:
        for name in EVERY_OPTION.keys() - {"aic_metrics"}:
            assert given.get(f"_{name}", given.get(name)) == EVERY_OPTION[name], name

    # torch_npu has stood down: it has no monitor process, yet children keep the variable.
    assert job.value("__import__('psutil').Process().children()") == []
    assert job.value("os.environ['PROF_CONFIG_PATH']") == str(job.control)
    job.finish()
    assert "[ERROR]" not in job.output


def test_torch_npu_would_arm_itself_without_us(tmp_path):
    # By exit code, since its monitor process writes into the middle of our lines.
    armed = "torch_npu.profiler.dynamic_profile._DynamicProfile().repeat_init"
    code = on_npu("2.13.0") + f"raise SystemExit(7 if {armed} else 0)"
    environ = {"PROF_CONFIG_PATH": tmp_path, "PYTHONPATH": TESTS / "doubles"}
    assert warm_python(code, check=False, STEPSCOPE_DISABLE=1, **environ).returncode == 7
    assert warm_python(code, check=False, **environ).returncode == 0


def test_a_script_that_calls_dynamic_profile_itself_gets_one_window(launch):
    setup = "dp = torch_npu.profiler.dynamic_profile; dp.init('control'); between_steps = dp.step"
    job = launch(on_npu("2.13.0") + setup).started()
    job.capture()
    assert [name for name, _, _ in native_calls(job)].count("start") == 1


def test_light_windows_missing_device_events_and_the_end_of_the_job(launch):
    job = launch(on_npu("2.13.0") + "npu_native.device_events = False").started()
    assert "no device events" in manifest_of(job.capture(detail="light"))["warnings"][0]
    phases = {"Forward#Sequential", "Backward", "Optimizer.step#Adam.step"}
    assert phases <= {text for _, _, text in native_calls(job)}
    request = job.ask(active=10**6)
    job.outcome(request, ["opened"])
    job.finish()
    assert manifest_of(job.trace(request))["partial"]


def with_a_parser(launch, version, **environ):
    """A job whose children can import that wheel too."""
    setup = f"sys.path.append({str(TESTS / 'doubles/npu_parser')!r})"
    wheel = vendor_wheel(f"torch_npu-{version}")
    return launch(on_npu(version) + setup, NPU_WHEEL=wheel, **environ).started()


@pytest.mark.parametrize("async_mode", [False, long(True)])
def test_a_failed_parse_gives_the_vendors_reason_and_loses_nothing(launch, async_mode):
    job = with_a_parser(launch, "2.13.0")
    request = job.ask(analyse=True, async_mode=async_mode)
    result = job.trace(request)
    job.until(lambda: "'msprof' command not found" in job.log)
    assert ("not parsed" in (job.outcome(request)["flaw"] or "")) != async_mode
    assert any(result.glob("PROF_*/device_0/data/*"))


@pytest.mark.parametrize(
    ("version", "folder", "umask"),
    [long("2.13.0", "plain", 0o022), ("2.7.1", "me@corp/lr=1e-3,a+b", 0o002)],
)
def test_capture_ends_with_a_report(launch, tmp_path, monkeypatch, version, folder, umask):
    """Older wheels refuse such a path, and folders that others may write to."""
    monkeypatch.setenv("STEPSCOPE_LOCAL_DIR", str(tmp_path / folder / "local"))
    parsed = shared_data("ascend-results/text-level1/rank0_ascend_pt/ASCEND_PROFILER_OUTPUT")
    job = with_a_parser(launch, version, NPU_PARSED=parsed)
    job.do(f"os.umask({umask})")
    job.outcome(job.ask(start_step=0, prof_dir=folder))
    done = cli("capture", job.control, "--steps", 1)
    assert done.returncode == 0 and "torch_npu is parsing" in done.stderr, done.stderr
    assert "hcom_allReduce" in done.stdout
    (result,) = tmp_path.rglob("*_ascend_pt")
    assert result.parents[1] == tmp_path / folder
    assert (result / "ASCEND_PROFILER_OUTPUT/trace_view.json").exists()


@pytest.mark.parametrize("version", ["2.1.0.post8", "2.13.0"])
def test_a_profiler_that_the_job_built_earlier_keeps_its_folder(launch, version):
    setup = """
api = torch_npu.profiler
theirs = api.profile(
    schedule=api.schedule(wait=0, warmup=0, active=1, repeat=1, skip_first=1),
    on_trace_ready=api.tensorboard_trace_handler("theirs", analyse_flag=False),
)
theirs.start()
"""
    job = launch(on_npu(version) + setup).started()
    job.capture()
    job.do("theirs.step(); theirs.step(); theirs.stop()")
    assert any(job.folder.glob("theirs/*_ascend_pt/PROF_*"))


def test_a_cut_in_the_warm_up_does_not_spoil_the_next_window(launch):
    job = launch(on_npu("2.13.0")).started()
    assert job.outcome(job.ask(warmup=10**6, max_window_s=0.2))["kind"] == "failed"
    assert any(job.capture().glob("PROF_*/device_0"))
    assert "Incorrect schedule" not in job.output


def test_the_arguments_of_operators_are_delivered(launch):
    job = launch(on_npu("2.13.0")).started()
    result = job.capture(experimental_config={"record_op_args": True})
    assert (result.with_name(f"{result.name}_op_args") / "Add.json").exists()
    assert sources.find(result.parent).sources == [result]


@pytest.mark.parametrize("variable", ["PROFILING_MODE", "PROFILER_SAMPLECONFIG"])
def test_under_msprof_the_failure_names_the_cause(launch, variable):
    job = launch(on_npu("2.13.0"), **{variable: "dynamic"}).started()
    assert variable in job.outcome(job.ask())["message"]


def test_a_cpu_window_after_transfer_to_npu(launch):
    overwrite = "torch.profiler.ProfilerActivity.CPU = torch_npu.profiler.ProfilerActivity.CPU"
    job = launch(on_npu("2.13.0").replace("torch_npu.npu._lazy_init()", overwrite)).started()
    assert len(steps_in(job.capture(active=2))) == 2


def test_a_receive_that_is_posted_ahead_holds_up_neither_the_step_nor_the_exit(launch):
    setup = """
import faults
def post():
    npu_native.device_idle.clear()
    time.sleep(2)
    npu_native.device_idle.set()
between_steps = faults.once_in("recording", post, 0)
"""
    job = launch(on_npu("2.13.0") + setup, STEPSCOPE_EXIT_WAIT=1).started()
    assert "max_window_s" in manifest_of(job.capture(active=99, max_window_s=0.3))["reason"]
    job.outcome(job.ask(active=10**6), ["opened"])
    job.do("npu_native.device_idle.clear(); sys.exit(6)", wait=False)
    assert job.process.wait(30) == 6 and "could not be stopped safely" in job.output


def test_the_ranges_of_a_window_empty_the_task_queue_only_once(launch, tmp_path):
    write_config(tmp_path / "control", {"device_time": False})
    job = launch(on_npu("2.7.1")).started()
    job.capture(active=3, detail="light", device_time=False)
    called = [name for name, _, _ in native_calls(job)]
    assert called.count("range_start") > 9 and called.count("empty_the_task_queue") == 1


def test_the_watch_times_the_npu(launch):
    setup = "from simulated_device import stream\n"
    setup += "def between_steps(): stream.launch(0.05), step % 4 or stream.drain()"
    job = launch(on_npu("2.13.0") + setup).started()
    job.until(lambda: job.status()["step"] > 50 and job.status()["recent"])
    assert job.status()["recent"]["median"]["device_forward_us"] > 45_000


@pytest.mark.parametrize("call", ["record", "elapsed_time", "range_start", "synchronize"])
def test_a_failed_launch_that_we_meet_first_still_ends_the_job(launch, call):
    job = launch(on_npu("2.13.0")).started()
    job.do(f"npu_native.errors[{call!r}] = npu_native.FAILED_LAUNCH", wait=False)
    if call in ("range_start", "synchronize"):
        write_config(job.control, {"start_step": -1, "detail": "light"})
    assert job.process.wait(60) == 1 and "RuntimeError: The Inner error" in job.output


def test_a_device_that_fails_in_a_window_does_not_stay_profiled(launch):
    setup = """
import faults
between_steps = faults.once_in("recording", lambda: setattr(npu_native, "device_error", "UCE"), 0)
"""
    job = launch(on_npu("2.13.0") + setup).started()
    assert "the device has failed" in manifest_of(job.capture(active=3))["warnings"][0]
    assert [name for name, _, _ in native_calls(job)].count("stop") == 1


def test_a_device_that_never_idles_between_steps_hangs_neither_end_of_a_window(launch):
    setup = """
import faults, stepscope.capture.window
stepscope.capture.window._DEVICE_FINISHES_WITHIN_S = 0.3
between_steps = faults.once_in("recording", npu_native.device_idle.clear, 0)
"""
    job = launch(on_npu("2.13.0") + setup).started()
    request = job.ask(active=3)
    job.until(lambda: "the window stays open" in job.output)
    job.do("npu_native.device_idle.set()")
    assert "the last step also holds" in manifest_of(job.trace(request))["warnings"][0]
    job.do("npu_native.device_idle.clear()")
    assert "posted ahead" in job.outcome(job.ask(active=2), ["failed"])["message"]
    assert [name for name, _, _ in native_calls(job)].count("start") == 1


@pytest.mark.long
def test_the_wait_for_data_is_seen_through_torch_npus_own_patch(launch):
    setup = """
def slowly(rows):
    time.sleep(0.03)
    return rows
loader = torch.utils.data.DataLoader(range(10**6), collate_fn=slowly)
batches = iter(loader)
def between_steps():
    next(iter(loader) if step > 100 else batches)
"""
    job = launch(on_npu("2.13.0") + setup).started()
    for step in (40, 220):
        job.until(lambda step=step: job.status()["step"] > step and job.status()["recent"])
        assert 29_000 < job.status()["recent"]["median"]["data_us"] < 55_000
