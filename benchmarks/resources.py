"""Memory, threads and open files of one job, after 10 windows and after 100."""

import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

import psutil
from common import HERE, print_machine, print_table

sys.path.insert(0, str(HERE.parent / "tests/support"))
from harness import TRAIN, Job


def resources(job):
    job.do("import faults; between_steps = lambda: faults.busy(2000)")
    process = psutil.Process(job.process.pid)
    for window in range(1, 101):
        shutil.rmtree(job.capture(active=3, with_stack=True, record_shapes=True).parent)
        if window in (10, 100):
            time.sleep(1)
            rss = f"{process.memory_info().rss / 2**20:.1f} MB"
            yield window, rss, process.num_threads(), min(process.num_fds() for _ in range(20))


def main():
    print_machine()
    with tempfile.TemporaryDirectory() as name:
        os.environ["STEPSCOPE_LOCAL_DIR"] = name
        job = Job(Path(name, "job"), [TRAIN], {})
        try:
            print_table(["Windows", "Resident", "Threads", "Open files"], resources(job.started()))
        finally:
            job.kill()


if __name__ == "__main__":
    main()
