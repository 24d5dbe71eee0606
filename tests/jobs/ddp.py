"""jobs/train.py under DistributedDataParallel, with gloo. The test's setup comes after ours."""

import runpy
import sys
from pathlib import Path

SETUP = """
import torch.distributed as dist
dist.init_process_group("gloo")
rank = dist.get_rank()
model = torch.nn.parallel.DistributedDataParallel(model)
plain_step = train_step

def train_step():
    global last_step
    plain_step()
    stop = torch.tensor(int(os.path.exists("stop")))
    dist.all_reduce(stop)
    last_step = 0 if stop else last_step
"""
sys.argv[1:] = [SETUP + "".join(sys.argv[1:])]
runpy.run_path(str(Path(__file__).with_name("train.py")))
