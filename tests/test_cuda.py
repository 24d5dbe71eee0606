import pytest
import torch
from harness import manifest_of, names, steps_in

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
ON_CUDA = "big = torch.ones(512, 512, device='cuda'); between_steps = lambda: big @ big"


@pytest.mark.parametrize("close", ["auto", "fast"])
@pytest.mark.parametrize("detail", ["full", "light"])
def test_windows_in_a_row_hold_kernels(launch, unharmed, close, detail):
    job = launch(ON_CUDA, cold=True).started()
    job.do("pass")
    for _ in range(5):
        trace = job.capture(active=3, close=close, detail=detail)
        assert manifest_of(trace)["activities"] == ["CPU", "CUDA"]
        assert len(steps_in(trace)) == 3 and len(names(trace, "kernel")) >= 3
    unharmed(job)


def test_a_cpu_job_leaves_the_device_alone(job):
    assert manifest_of(job.capture(activities=["CPU", "CUDA"]))["activities"] == ["CPU"]
    assert not job.value("torch.cuda.is_initialized()")
