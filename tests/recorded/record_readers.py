"""Records one small file for each reader whose real writer runs here: `record_readers.py`.

It needs the environment of `scripts/test`. Nsight Systems, CANN's database and HCCL's analysis
have no writer without a device, so `tests/analysis/test_readers.py` writes those by hand.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).absolute().parent
sys.path += [str(HERE.parent), str(HERE.parents[1] / "benchmarks")]

from anonymous_archive import anonymise, pack  # noqa: E402
from doubles.fake_cann import build  # noqa: E402

# Two steps of three matrix products, by torch_npu's own profiler, parser and allocator.
ASCEND = """
import json, pickle, sysconfig, torch, torch_npu
from torch_npu.profiler import profile, schedule, tensorboard_trace_handler

def multiply(matrix):
    return matrix @ matrix @ matrix @ matrix

torch.npu.set_device(0)
torch.npu.memory._record_memory_history(stacks="python")
matrix = torch.ones(512, 512).npu()
saver = tensorboard_trace_handler("ascend", "rank0")
plan = schedule(wait=0, warmup=0, active=2, repeat=1)
with profile(schedule=plan, on_trace_ready=saver, profile_memory=True) as window:
    for _ in range(2):
        multiply(matrix)
        torch.npu.synchronize()
        window.step()
text = json.dumps(torch.npu.memory._snapshot())
text = text.replace(sysconfig.get_path("purelib"), "/usr/lib/python3/site-packages")
with open("snapshot.pickle", "wb") as file:
    pickle.dump(json.loads(text), file)
"""
# Rank 1 never enters the second collective.
FLIGHT_RECORDER = """
import os, time, torch, torch.distributed as dist

dist.init_process_group("gloo")
dist.all_reduce(torch.ones(4))
if dist.get_rank() == 0:
    dist.all_reduce(torch.ones(8), async_op=True)
time.sleep(1)
os.makedirs("flight", exist_ok=True)
with open(f"flight/dump_{dist.get_rank()}", "wb") as file:
    file.write(torch._C._distributed_c10d._dump_fr_trace(includeStackTraces=False))
time.sleep(1)
os._exit(0)
"""


def run(folder, script, *launcher, **environ):
    # By its relative name, which is all that a pickle then has of its path.
    code = f"exec(compile({script!r}, 'job.py', 'exec'))"
    command = [*launcher, sys.executable, "-c", code]
    subprocess.run(command, cwd=folder, env=os.environ | environ, check=True)


with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    wheel = next(Path(os.environ["VENDOR_WHEELS"]).glob("torch_npu-2.13.*"))
    run(folder, ASCEND, **{key: str(value) for key, value in build.variables(wheel).items()})
    ranks = ["torchrun", "--standalone", "--nproc-per-node=2", "--no-python"]
    run(folder, FLIGHT_RECORDER, *ranks, TORCH_FR_BUFFER_SIZE="100")
    (result,) = folder.glob("ascend/*_ascend_pt")
    tables = [*result.rename(result.with_name("rank0_ascend_pt")).glob("ASCEND_PROF*/*.[cj]s*")]
    anonymise(tables, {folder: "/job"})
    pack(
        [*tables, folder / "snapshot.pickle", *folder.glob("flight/*")],
        folder,
        HERE / "readers.tar.xz",
    )
