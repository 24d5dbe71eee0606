"""A running job, and the ways in which people hand it a config."""

import json
import os
import shutil
import time

import pytest
from harness import cli, load_trace, manifest_of, names, steps_in, write_config

from stepscope.config.loader import template


def saved(job):
    return len(job.traces())


def test_two_captures_with_different_options(launch, unharmed):
    job = launch().started()
    assert (job.control / "profiler_config.json").read_bytes() == template()
    metadata = {'a "b"': ["c:\\d", {"rank": 9}], "é": 1}
    start = job.value("step") + 120
    first = job.capture(start_step=start, warmup=1, active=3, record_shapes=True, metadata=metadata)
    second = job.capture(with_stack=True, profile_memory=True, gzip=True, prof_dir="out/deep")

    assert steps_in(first) == [start + 1, start + 2, start + 3]
    assert names(first, "user_annotation").count("Optimizer.step#Adam.step") == 3
    trace = load_trace(first)
    assert trace["distributedInfo"] == {"rank": 0, "world_size": 1}
    assert metadata.items() <= trace.items()
    assert any("Input Dims" in event.get("args", {}) for event in trace["traceEvents"])
    assert not names(first, "python_function")
    manifest = manifest_of(first)
    assert (manifest["version"], manifest["first_step"], manifest["steps"]) == (1, start + 1, 3)
    assert not manifest["partial"]

    assert second.name == "rank0.pt.trace.json.gz" and second.parents[1] == job.folder / "out/deep"
    assert any("train_step" in name for name in names(second, "python_function"))
    assert "[memory]" in names(second, "cpu_instant_event")
    unharmed(job)


def test_every_way_of_saving_asks_again(job):
    config, content = job.control / "profiler_config.json", b'{"start_step": -1, "sample_s": 0}'

    def same_mtime_new_content():
        before = config.stat()
        config.write_bytes(content + b" ")
        os.utime(config, ns=(before.st_atime_ns, before.st_mtime_ns))

    def swap_like_a_config_map():
        version = job.control / f"..{time.time_ns()}"
        version.mkdir()
        (version / config.name).write_bytes(content)
        (job.control / "..new").symlink_to(version.name)
        os.replace(job.control / "..new", job.control / "..data")
        if not config.is_symlink():
            (job.control / "link").symlink_to(f"..data/{config.name}")
            os.replace(job.control / "link", config)

    def recreate_the_folder():
        job.control.rename(job.folder / "old")
        shutil.rmtree(job.folder / "old", ignore_errors=True)
        write_config(job.control, content)

    for count, save in enumerate(
        [
            lambda: config.write_bytes(content),
            lambda: config.write_bytes(content),
            same_mtime_new_content,
            lambda: write_config(job.control, content),
            swap_like_a_config_map,
            swap_like_a_config_map,
            recreate_the_folder,
        ],
        start=1,
    ):
        save()
        job.until(lambda count=count: saved(job) == count, f"capture {count}")
    job.finish()
    assert saved(job) == 7


def test_a_refused_edit_is_shown_and_leaves_the_pending_window(job):
    pending = job.ask(start_step=10**9)
    job.outcome(pending, ["accepted"])
    job.outcome(job.ask(with_stacks=True))
    job.until(lambda: job.output)
    for place in (job.output, job.log, job.status()["config_error"]):
        assert 'unknown key "with_stacks" (set to true). Did you mean "with_stack"?' in place
    assert job.status()["state"] == "waiting"

    assert "has passed" in job.outcome(job.ask(start_step=1))["message"]
    assert "left out" in job.outcome(write_config(job.control, {"active": 2}))["message"]
    assert "1 MiB" in job.outcome(write_config(job.control, b" " * (2 << 20)))["message"]
    assert "has passed" in job.output and "left out" in job.output


@pytest.mark.thorough
def test_a_half_written_file_is_retried_quietly(job):
    with open(job.control / "profiler_config.json", "wb", buffering=0) as file:
        file.write(b'{"start_step": -1, "act')
        time.sleep(1)
        file.write(b'ive": 2}')
    job.until(lambda: saved(job))
    assert "ERROR" not in job.log
    assert "ends too early" in job.outcome(write_config(job.control, b'{"active": '))["message"]


def test_an_edit_during_a_window_runs_after_it(job):
    first = job.ask(active=80)
    job.outcome(first, ["opened"])
    second = job.capture(active=2)
    assert len(steps_in(job.trace(first))) == 80
    assert steps_in(second)[0] > steps_in(job.trace(first))[-1]


def test_a_file_at_launch_counts_unless_it_was_served(launch, tmp_path):
    write_config(tmp_path / "control", {"start_step": -1, "active": 2})
    for _ in range(2):
        job = launch("last_step = 5")
        assert job.wait() == 0
    assert [steps_in(trace) for trace in job.traces()] == [[1, 2]]
    assert "an earlier run served this request" in job.log


def test_periodic_windows(launch, tmp_path):
    write_config(tmp_path / "control", {"start_step": 1, "active": 2, "every": 20, "repeat": 3})
    job = launch("last_step = 90")
    assert job.wait() == 0
    assert [steps_in(trace) for trace in job.traces()] == [[1, 2], [21, 22], [41, 42]]


def test_the_disk_cap_refuses_and_deletes_nothing(job):
    (job.folder / "checkpoint").write_bytes(bytes(2 << 20))
    series = job.ask(every=5, max_disk_mb=0.5)
    assert "max_disk_mb is 0.5" in job.outcome(series, ["dropped"])["message"]
    traces = job.traces()
    assert len(traces) > 1
    assert job.outcome(job.ask(max_disk_mb=0.5))["kind"] == "refused"
    assert job.traces() == traces


def test_torch_npus_template_works_with_no_npu(job):
    config = json.loads(template(on_ascend=True)) | {"activities": ["CPU", "NPU"], "start_step": -1}
    config["experimental_config"] |= {"l2_cache": True, "profiler_level": "Level1"}
    for _ in range(2):
        assert "aten::addmm" in names(job.capture(**config), "cpu_op")
    assert job.log.count("this job uses no NPU; recording CPU") == 1
    assert job.log.count("these options are ignored: profiler_level, l2_cache") == 1


def test_a_single_capture_leaves_the_configs_series_alone(job):
    job.ask(active=1, every=20)
    job.until(job.traces)
    asked = (job.control / "profiler_config.json").read_bytes()
    done = cli("capture", job.control, "--steps", "2", "--no-report")
    (single,) = done.stdout.split()
    steps = steps_in(single)
    assert len(steps) == 2
    job.until(lambda: steps_in(job.traces()[-1])[0] > steps[-1])
    assert (job.control / "profiler_config.json").read_bytes() == asked
    assert not (job.control / "capture_request.json").exists()
