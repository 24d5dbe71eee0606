"""The real torch_npu wheels' Python layer, over a double of the native one. No NPU is used."""

import json

import pytest
from harness import TESTS, manifest_of, on_npu, vendor_wheel, warm_python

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
    job = launch(on_npu(version), cold=version == "2.13.0").started()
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
    assert {"Forward#Sequential", "Backward"} <= {text for _, _, text in native_calls(job)}
    request = job.ask(active=10**6)
    job.outcome(request, ["opened"])
    job.finish()
    assert manifest_of(job.trace(request))["partial"]


@pytest.mark.parametrize("async_mode", [False, True])
def test_the_analysis_runs_in_a_child_and_its_failure_loses_nothing(launch, tmp_path, async_mode):
    # The child imports the real wheel, whose analysis needs the CANN toolkit and says so.
    wheel = str(vendor_wheel("torch_npu-2.13.0"))
    job = launch(on_npu("2.13.0") + f"sys.path.append({wheel!r})").started()
    result = job.capture(analyse=True, async_mode=async_mode)
    job.until(lambda: "the analysis failed" in job.log)
    assert (job.log.index(" saved: ") < job.log.index("the analysis failed")) == async_mode
    assert any(result.glob("PROF_*/device_0/data/*"))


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
