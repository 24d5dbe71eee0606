"""The simulated device computes what the CPU does, and its timeline has a real GPU's laws."""

import json

import numpy as np
import pytest
from harness import python, shared_data

from stepscope.analysis.model import vocabulary
from stepscope.analysis.model.trace import UNKNOWN, Kind
from stepscope.analysis.read.traces import read

JOB = """
import copy, json, torch
from torch import nn
on_cpu = nn.Sequential(nn.Conv2d(4, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 30 * 30, 64))
model, batch = copy.deepcopy(on_cpu).to("sim"), torch.randn(8, 4, 32, 32)
on_cpu(batch).sum().backward()
side, large = torch.sim.Stream(), torch.ones(512, 512, device="sim")
with torch.profiler.profile() as profiler:
    with side:
        large @ large
    (loss := model(batch.to("sim")).sum()).backward()
    gradient = model[0].weight.grad.cpu()
    side_is_done = side.query()
    torch.sim.synchronize()
profiler.export_chrome_trace("trace.json")
same = torch.allclose(gradient, on_cpu[0].weight.grad, atol=1e-4)
print(json.dumps([same, side_is_done, torch.accelerator.memory_allocated() > large.nbytes]))
"""


def check_the_laws(path):
    (trace,) = read(path, lambda share: None)
    device, host = trace.device, trace.host
    known = device.take((device.launch != UNKNOWN) & trace.of_kind(device, Kind.COMPUTE))
    assert len(known) > 5 and np.mean(known.start >= known.launch) > 0.99
    for stream in np.unique(known.track):
        ours = known.take(known.track == stream)
        # A real kernel may begin a little before the one ahead of it has ended.
        assert (np.diff(ours.launch) >= 0).all() and (np.diff(ours.end) >= 0).all()
    # A sync of the whole device returns only once all that was launched before it has ended.
    syncs = host.take(trace.named(host, vocabulary.SYNC, Kind.RUNTIME))
    for start, end, name in zip(syncs.start, syncs.end, syncs.name, strict=True):
        if trace.text(name) == "cudaDeviceSynchronize":
            assert (known.end[known.launch < start] <= end + 50_000).all()
    assert (known.start - known.launch_end).max() > 500_000  # The host runs ahead.


def test_values_streams_and_memory(simulated_device, tmp_path):
    done = python(JOB, cwd=tmp_path, PYTHONPATH=simulated_device)
    same, side_was_done, counts_memory = json.loads(done.stdout)
    assert same and counts_memory and not side_was_done
    check_the_laws(tmp_path / "trace.json")


@pytest.mark.parametrize("folder", ["traces/eight-h100", "kineto/diff-test"])
def test_real_traces_have_the_same_laws(folder):
    check_the_laws(min(shared_data(folder).rglob("*.json*")))
