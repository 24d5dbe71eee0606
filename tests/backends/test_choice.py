"""CUDA's decisions, with the device doubled. test_hardware.py runs on a real one."""

import gzip
import os
from pathlib import Path

import pytest
import torch
from harness import manifest_of, shared_data

from stepscope.config.loader import from_data
from stepscope.errors import StepscopeError
from stepscope.job.backends import device_access
from stepscope.job.backends.kineto import CudaBackend
from stepscope.job.backends.registry import CPU
from stepscope.job.native import fast_close, proved

CUDA = CudaBackend()


@pytest.mark.parametrize(
    ("asked", "backend", "recorded", "noted"),
    [
        ([], CPU, ("CPU",), False),
        ([], CUDA, ("CPU", "CUDA"), False),
        (["CPU"], CUDA, ("CPU",), False),
        (["CUDA"], CUDA, ("CUDA",), False),
        (["CPU", "NPU"], CUDA, ("CPU", "CUDA"), True),
        (["CUDA"], CPU, ("CPU",), True),
    ],
)
def test_activities(asked, backend, recorded, noted):
    pytest.importorskip("torch")
    choice = backend.choose(from_data({"activities": asked}))
    assert (choice.activities, bool(choice.notes)) == (recorded, noted)


def test_the_fast_close_runs_only_where_proved_or_forced(monkeypatch):
    pytest.importorskip("torch")
    if fast_close.why_unavailable():
        pytest.skip(fast_close.why_unavailable())
    assert CUDA.choose(from_data({})).close_path == "stock"
    monkeypatch.setattr(proved, "torch_release", lambda: "2.8")
    assert CPU.choose(from_data({"with_stack": True})).close_path == "stock"
    monkeypatch.setattr(proved, "PROVED", {})
    assert "has not been proved on" in CPU.choose(from_data({})).close_reason
    monkeypatch.setenv("STEPSCOPE_CLOSE", "fast")
    assert CUDA.choose(from_data({})).close_path == "fast"
    assert CPU.choose(from_data({"close": "stock"})).close_path == "stock"


@pytest.mark.parametrize(("cuda", "recorded"), [("11.8", ("CPU",)), ("12.1", ("CPU", "CUDA"))])
def test_cuda_11_gets_no_first_window_after_a_graph(monkeypatch, cuda, recorded):
    monkeypatch.setattr(pytest.importorskip("torch").version, "cuda", cuda)
    assert CudaBackend().choose(from_data({})).activities == ("CPU", "CUDA")
    monkeypatch.setattr(device_access, "graph_was_captured", True)
    assert CudaBackend().choose(from_data({})).activities == recorded


def checked(folder: Path, content: bytes):
    config = from_data({})
    (folder / "trace.json").write_bytes(content)
    return CUDA.recorder(CUDA.choose(config), config, folder)._checked()


@pytest.mark.parametrize(("name", "warned"), [("alexnet/trace", False), ("cpu-only/rank-34", True)])
def test_a_cuda_trace_with_no_device_events_draws_a_warning(tmp_path, name, warned):
    sample = shared_data(f"kineto/{name}.json.gz")
    content = gzip.decompress(sample.read_bytes()).rstrip()[:-1] + b',"traceName": "" }'
    assert bool(checked(tmp_path, content).warnings) == warned
    with pytest.raises(StepscopeError, match="could not write the whole trace"):
        checked(tmp_path, content[:1000])


def test_cupti_is_not_torn_down_under_old_cuda_graphs_whatever_was_set(monkeypatch):
    from torch._inductor import config

    monkeypatch.setattr(config.triton, "cudagraphs", True)
    monkeypatch.setattr(torch.version, "cuda", "12.4")
    monkeypatch.setenv("TEARDOWN_CUPTI", "1")
    monkeypatch.setenv("DISABLE_CUPTI_LAZY_REINIT", "0")
    CUDA.before_recording()
    assert (os.environ["TEARDOWN_CUPTI"], os.environ["DISABLE_CUPTI_LAZY_REINIT"]) == ("0", "1")


# Kineto's toggle ends with a wait for the whole device.
TOGGLE = """
import async_device as device
device.install()
toggles = []
def toggle(on, activities):
    toggles.append([on, [activity.name for activity in activities]])
    device.synchronize()
torch._C._autograd._toggle_collection_dynamic = toggle
"""


def test_the_fast_close_stops_the_devices_recording_with_the_last_step(launch):
    job = launch(TOGGLE).started()
    job.capture(close="stock")
    assert job.value("toggles") == []
    job.capture(close="fast")
    assert job.value("toggles") == [[False, ["CUDA"]]]


def test_the_fast_close_does_not_wait_for_a_stream_that_is_stuck(launch):
    stuck = "torch.cuda.synchronize = device.synchronize = lambda *_: time.sleep(99)"
    job = launch(TOGGLE + stuck).started()
    warnings = manifest_of(job.capture(close="fast"))["warnings"]
    assert job.value("toggles") == [] and "kernels of later steps" in warnings[0]
    job.finish()


def test_kinetos_full_buffers_draw_a_warning(launch):
    job = launch(TOGGLE + "torch._C._autograd._is_kineto_stopped = lambda: True").started()
    assert "buffers were full" in manifest_of(job.capture())["warnings"][0]


def test_another_accelerator_is_not_taken_for_a_cpu(launch):
    job = launch("""
        import async_device as device, types
        runtime = types.ModuleType("toy")
        runtime.is_initialized = runtime.is_available = lambda: True
        runtime.current_device, runtime.current_stream = lambda: 0, lambda *_: device.Stream()
        torch.utils.rename_privateuse1_backend("toy")
        torch._register_device_module("toy", runtime)
        optimizer._accelerator_graph_capture_health_check = lambda: None
        torch.Tensor.backward = lambda loss: None  # The engine would look for its C++ hooks.
    """).started()
    manifest = manifest_of(job.capture())
    assert job.status()["device"] == "TOY" and manifest["activities"] == ["CPU", "TOY"]
    assert "no device events" in manifest["warnings"][0]
