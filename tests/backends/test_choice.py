"""CUDA's decisions, with the device doubled. tests/backends/test_cuda.py runs on a real one."""

from pathlib import Path

import pytest
import torch  # noqa: F401 - the choice depends on the torch that the job has loaded
from harness import shared_data

from stepscope.backends.cuda import CudaBackend
from stepscope.backends.libtorch import fast_close
from stepscope.backends.registry import CPU
from stepscope.config.loader import from_data
from stepscope.errors import StepscopeError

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
    choice = backend.choose(from_data({"activities": asked}))
    assert (choice.activities, bool(choice.notes)) == (recorded, noted)


def test_the_fast_close_runs_only_where_proved_or_forced(monkeypatch):
    if fast_close.why_unavailable():
        pytest.skip(fast_close.why_unavailable())
    assert CUDA.choose(from_data({})).close_path == "stock"
    monkeypatch.setattr(fast_close, "PROVED_TORCH", ())
    assert "has not been proved on" in CPU.choose(from_data({})).close_reason
    monkeypatch.setenv("STEPSCOPE_CLOSE", "fast")
    assert CUDA.choose(from_data({})).close_path == "fast"
    assert CPU.choose(from_data({"close": "stock"})).close_path == "stock"


def checked(folder: Path, content: bytes):
    config = from_data({})
    (folder / "trace.json").write_bytes(content)
    return CUDA.recorder(CUDA.choose(config), config, folder)._checked()


@pytest.mark.parametrize(("name", "warned"), [("alexnet/trace", False), ("cpu-only/rank-34", True)])
def test_a_cuda_trace_with_no_device_events_draws_a_warning(tmp_path, name, warned):
    import gzip

    sample = shared_data(f"kineto/{name}.json.gz")
    content = gzip.decompress(sample.read_bytes()).rstrip()[:-1] + b',"traceName": "" }'
    assert bool(checked(tmp_path, content).warnings) == warned
    with pytest.raises(StepscopeError, match="could not write the whole trace"):
        checked(tmp_path, content[:1000])
