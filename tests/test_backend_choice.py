"""CUDA's decisions, with the device doubled. tests/test_cuda.py runs on a real one."""

from pathlib import Path

import pytest
import torch  # noqa: F401 - the choice depends on the torch that the job has loaded
from harness import shared_data

from stepscope.backends import native
from stepscope.backends.choose import choose
from stepscope.backends.kineto import KinetoRecorder
from stepscope.config.loader import from_data
from stepscope.errors import StepscopeError


@pytest.mark.parametrize(
    ("asked", "accelerator", "recorded", "noted"),
    [
        ([], None, ("CPU",), False),
        ([], "CUDA", ("CPU", "CUDA"), False),
        (["CPU"], "CUDA", ("CPU",), False),
        (["CUDA"], "CUDA", ("CUDA",), False),
        (["CPU", "NPU"], "CUDA", ("CPU", "CUDA"), True),
        (["CUDA"], None, ("CPU",), True),
    ],
)
def test_activities(asked, accelerator, recorded, noted):
    choice = choose(from_data({"activities": asked}), accelerator)
    assert (choice.activities, bool(choice.notes)) == (recorded, noted)


def test_the_fast_close_runs_only_where_proved_or_forced(monkeypatch):
    if native.why_unavailable():
        pytest.skip(native.why_unavailable())
    assert choose(from_data({}), "CUDA").close_path == "stock"
    monkeypatch.setattr(native, "PROVED_TORCH", ())
    assert "has not been proved on" in choose(from_data({}), None).close_reason
    monkeypatch.setenv("STEPSCOPE_CLOSE", "fast")
    assert choose(from_data({}), "CUDA").close_path == "fast"
    assert choose(from_data({"close": "stock"}), None).close_path == "stock"


def checked(folder: Path, content: bytes):
    config = from_data({})
    (folder / "trace.json").write_bytes(content)
    return KinetoRecorder(choose(config, "CUDA"), config, folder)._checked()


@pytest.mark.parametrize(("name", "warned"), [("alexnet/trace", False), ("cpu-only/rank-34", True)])
def test_a_cuda_trace_with_no_device_events_draws_a_warning(tmp_path, name, warned):
    import gzip

    sample = shared_data(f"kineto/{name}.json.gz")
    content = gzip.decompress(sample.read_bytes()).rstrip()[:-1] + b',"traceName": "" }'
    assert bool(checked(tmp_path, content).warnings) == warned
    with pytest.raises(StepscopeError, match="could not write the whole trace"):
        checked(tmp_path, content[:1000])
