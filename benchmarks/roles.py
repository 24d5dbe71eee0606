"""What the watch costs in a job of six processes with four roles.

Each role answers requests that take 50 ms, in armed and unarmed jobs that take turns.
"""

import json
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
import time

import psutil
from common import CLEAN, print_machine, print_table

ROLES = ("trainer", "reward", "rollout", "rollout", "rollout")
SECONDS, TURNS = 12, 5


def serve(pipe, then=lambda: None):
    while pipe.recv():
        then()
        time.sleep(0.05)
        pipe.send(None)


def trainer(pipe):
    import torch

    model = torch.nn.Linear(8, 8)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    serve(pipe, lambda: (model(torch.ones(8)).sum().backward(), optimizer.step()))


def reward(pipe):
    serve(pipe)


def rollout(pipe):
    serve(pipe)


def drive(seconds):
    pipes, children = [], []
    for role in ROLES:
        ours, theirs = multiprocessing.Pipe()
        children.append(multiprocessing.Process(target=globals()[role], args=(theirs,)))
        children[-1].start()
        pipes.append(ours)
    trips, end = {role: [] for role in ROLES}, time.monotonic() + seconds
    while time.monotonic() < end:
        for role, pipe in zip(ROLES, pipes, strict=True):
            began = time.perf_counter()
            pipe.send(True)
            pipe.recv()
            trips[role].append(time.perf_counter() - began)
    for pipe in pipes:
        pipe.send(False)
    print(json.dumps({role: statistics.median(each) for role, each in trips.items()}))


def launch(folder, seconds, *, armed):
    environ = CLEAN | ({"PROF_CONFIG_PATH": f"{folder}/control"} if armed else {})
    command = [sys.executable, __file__, str(seconds)]
    return psutil.Popen(command, env=environ, stdout=subprocess.PIPE)


def requests():
    times = {True: [], False: []}
    for armed in (True, False) * TURNS:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            times[armed].append(json.loads(launch(folder, SECONDS, armed=armed).communicate()[0]))
    for role in dict.fromkeys(ROLES):
        armed, plain = (statistics.median(each[role] for each in times[a]) for a in (True, False))
        yield role, f"{1e3 * plain:.2f}", f"{1e3 * armed:.2f}", f"{armed / plain:.3f}"


if __name__ == "__main__" and sys.argv[1:]:
    drive(float(sys.argv[1]))
elif __name__ == "__main__":
    print_machine()
    print_table(("Role", "A request, unarmed (ms)", "Armed (ms)", "Ratio"), requests())
