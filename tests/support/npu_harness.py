"""Jobs on the real torch_npu, over the stand-in for CANN in doubles/fake_cann."""

import functools
import os
import shutil
import subprocess
import sys

import pytest
from doubles.fake_cann import build
from harness import vendor_wheel
from warm_start import WarmParent

# Moves jobs/train.py to the device. Kernels compute nothing there, so no loss is noted.
ON_AN_NPU = """
import torch_npu
from fake_cann import control as cann
torch.npu.set_device(int(os.environ.get("LOCAL_RANK", 0)))
model.npu()
if "RANK" in os.environ:
    import torch.distributed as dist
    dist.init_process_group("hccl")
    rank, model = dist.get_rank(), torch.nn.parallel.DistributedDataParallel(model)
batch = torch.randn(4, 8).npu()
def train_step():
    global step, loss
    loss = model(batch).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    step += 1
"""


@functools.cache
def npu_release():
    code = "from importlib.metadata import version; print(version('torch'))"
    torch = subprocess.check_output([os.environ.get("JOB_PYTHON", sys.executable), "-c", code])
    return tuple(map(int, torch.split(b".")[:2]))


def npu_variables():
    if not shutil.which("c++"):
        pytest.skip("needs a C++ compiler, for the stand-in for CANN")
    return build.variables(vendor_wheel("torch_npu-{}.{}.*".format(*npu_release())))


@functools.cache
def npu_parent():
    """It has not imported torch_npu, which must find a job armed as it is imported."""
    return WarmParent(LD_LIBRARY_PATH=npu_variables()["LD_LIBRARY_PATH"]).keep_a_monitor_warm()
