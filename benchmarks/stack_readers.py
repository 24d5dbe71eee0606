"""What one look at a running job's stacks costs with Austin, py-spy and pystack.

Needs `pip install py-spy pystack`. None of them pauses the job here. The monitor needs a stack at a
moment of its own choosing, which py-spy gives only by `dump`, and not while it records.
"""

import resource
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

from common import CLEAN, HERE, print_machine, print_table

from stepscope.monitor.stacks.readers import Austin

JOB = """
from common import transformer_step
step = transformer_step(4)
print(step(), flush=True)
while True:
    step()
"""


def cpu_s():
    kinds = (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    return sum(used.ru_utime + used.ru_stime for used in map(resource.getrusage, kinds))


def with_austin(pid, looks):
    with closing(Austin(pid)) as austin:
        for _ in range(looks):
            with closing(austin.rounds()) as rounds:
                yield pid in next(rounds)


def with_py_spy(pid, looks):
    command = [Path(sys.executable).with_name("py-spy"), "dump", "--nonblocking", f"--pid={pid}"]
    for _ in range(looks):
        yield subprocess.run(command, capture_output=True).returncode == 0


def with_pystack(pid, looks):
    from pystack.engine import get_process_threads

    for _ in range(looks):
        try:
            yield bool(list(get_process_threads(pid, stop_process=False)))
        except Exception:
            yield False


def main(looks=300):
    print_machine()
    job = subprocess.Popen([sys.executable, "-c", JOB], cwd=HERE, env=CLEAN, stdout=subprocess.PIPE)
    job.stdout.readline()
    readers = {"Austin": with_austin, "py-spy": with_py_spy, "pystack": with_pystack}
    costs = {}
    try:
        for name, read in readers.items():
            began = cpu_s()
            whole = sum(time.sleep(0.02) or each for each in read(job.pid, looks))
            costs[name] = (cpu_s() - began) / looks, 1 - whole / looks
    finally:
        job.kill()
    rows = [
        (name, f"{s * 1e3:.2f} ms", f"{s / costs['Austin'][0]:.0f}", f"{failed:.0%}")
        for name, (s, failed) in costs.items()
    ]
    print_table(["Reader", "CPU time of a look", "Of Austin's", "Looks that failed"], rows)


if __name__ == "__main__":
    main()
