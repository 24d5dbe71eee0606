"""The calls that a rank makes on the job's store for the monitor."""

import pytest
from harness import warm_python

CALLS = """
import torch, torch.distributed as dist
from stepscope.job.agent.reporter import JobStore
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
if {is_old}:
    torch.__version__ = type(torch.__version__)("2.1.0")
    del dist.Store.compare_set
call = JobStore().call
read = claim = lambda *arguments: call("compare_set", [*arguments])
absent = read("a", "?", "?")
call("set", ["a", "put"])
print(absent, read("a", "?", "?"), claim("a", "", "x"), claim("b", "", "1"), claim("b", "", "2"))
"""


@pytest.mark.parametrize("is_old", [False, True])
def test_a_torch_whose_compare_set_crashes_gets_the_same_answers_without_it(is_old):
    assert warm_python(CALLS.format(is_old=is_old)).stdout.split() == ["?", "put", "put", "1", "1"]
