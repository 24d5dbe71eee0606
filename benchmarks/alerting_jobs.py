"""The jobs of `alerts.py`: healthy ones that pause, and ones that fail. The argument names one."""

import io
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader

PAUSE_S, TRAINS_S = 25, 15
torch.set_num_threads(1)


def trainer(wrap=lambda model: model):
    model = wrap(torch.nn.Linear(32, 32))
    optimizer = torch.optim.SGD(model.parameters(), 0.001)

    def train(seconds=TRAINS_S, batches=None):
        for _ in batches or range(10 * seconds):
            optimizer.zero_grad()
            model(torch.ones(4, 32)).sum().backward()
            optimizer.step()
            time.sleep(0.1)

    return model, train


def around(pause):
    def job():
        model, train = trainer()
        train()
        pause(model)
        train()

    return job


def answered_later():
    """Gives a standard input on which someone types after the pause."""
    ours, theirs = os.pipe()
    os.dup2(ours, 0)
    threading.Timer(PAUSE_S, os.write, (theirs, b"continue\n")).start()


class Rows:
    def __len__(self):
        return 10 * PAUSE_S

    def __getitem__(self, index):
        return time.sleep(0.1) or torch.ones(32)


class SlowDisk(io.FileIO):
    def write(self, content):
        for at in range(0, len(content), 1 << 16):
            super().write(content[at : at + (1 << 16)])
            time.sleep(0.25)
        return len(content)


def evaluate(model):
    with torch.no_grad():
        for batch in DataLoader(Rows()):
            model(batch)


def score(_=None):
    for _ in range(10 * PAUSE_S):
        sorted(str(number) for number in range(20_000))
        time.sleep(0.08)


def save(_):
    with SlowDisk("weights.pt", "w") as file:
        torch.save(torch.ones(PAUSE_S << 16), file)


def score_in_a_child(_):
    code = f"import time\nfor _ in range({PAUSE_S}): sum(range(10**7)), time.sleep(0.8)"
    subprocess.run([sys.executable, "-c", code])


def suspend(pids):
    words = " ".join(map(str, pids))
    command = f"kill -STOP {words}; sleep {PAUSE_S}; kill -CONT {words}"
    subprocess.run(command, shell=True, start_new_session=True)


def monitor():
    from stepscope.job.step_counter import meter
    from stepscope.protocol.shared_memory import Word

    return int(meter.words[Word.MONITOR])


def starts_quietly():
    train = trainer()[1]
    time.sleep(2 * PAUSE_S)
    train()


def spawns_workers_each_epoch():
    train = trainer()[1]
    for _ in range(3):
        train(batches=DataLoader(range(60), num_workers=2, multiprocessing_context="spawn"))


def evaluates_on_one_rank():
    torch.distributed.init_process_group("gloo")
    model, train = trainer(torch.nn.parallel.DistributedDataParallel)
    train()
    if torch.distributed.get_rank() == 0:
        score()
        save(model)
    torch.distributed.barrier()
    train()
    torch.distributed.destroy_process_group()


def hogwild_trainer(seconds):
    trainer()[1](seconds)


def hogwild():
    trainers = [multiprocessing.Process(target=hogwild_trainer, args=[n]) for n in (20, 45)]
    [each.start() for each in trainers], [each.join() for each in trainers]


def ends_its_workers():
    train = trainer()[1]
    for _ in range(6):
        with multiprocessing.Pool(3) as pool:
            pool.map_async(time.sleep, [99] * 3)
            train(8)


def leaves_by_os_exit():
    trainer()[1]()
    os._exit(0)


def notebook():
    from jupyter_client.manager import start_new_kernel

    manager, client = start_new_kernel(cwd=Path(__file__).parent)
    for cell in ("from alerting_jobs import *; train = trainer()[1]", "train()", "train()"):
        client.execute_interactive(cell)
        time.sleep(PAUSE_S)
    client.stop_channels()
    manager.shutdown_kernel()


HEALTHY = {
    "idle notebook": notebook,
    "suspended": around(lambda _: suspend([os.getpid()])),
    "suspended with its monitor": around(lambda _: suspend([os.getpid(), monitor()])),
    "input": around(lambda _: answered_later() or input()),
    "debugger": around(lambda _: answered_later() or breakpoint()),
    "quiet start-up": starts_quietly,
    "spawned workers": spawns_workers_each_epoch,
    "evaluation": around(evaluate),
    "metric in Python": around(score),
    "metric in a child": around(score_in_a_child),
    "slow save": around(save),
    "two ranks": evaluates_on_one_rank,
    "Hogwild": hogwild,
    "ends its workers": ends_its_workers,
    "os._exit(0)": leaves_by_os_exit,
}


def fails(fault):
    def job():
        trainer()[1](5)
        Path("began").write_text(str(time.time()))
        fault()

    return job


def spin():
    while not os.path.exists("never"):
        pass


def poll():
    while not os.path.exists("never"):
        time.sleep(0.2)


def deadlock():
    with (lock := threading.Lock()), lock:
        pass


def before_a_model():
    Path("began").write_text(str(time.time()))
    torch.load("no-such-data.pt")


# With the kind of the alert.
FAULTS = {
    "exception": (fails(lambda: 1 / 0), "crash"),
    "exit code": (fails(lambda: sys.exit(3)), "crash"),
    "before a model": (before_a_model, "crash"),
    "SIGKILL": (fails(lambda: signal.raise_signal(signal.SIGKILL)), "killed"),
    "SIGTERM": (fails(lambda: signal.raise_signal(signal.SIGTERM)), "killed"),
    "abort": (fails(os.abort), "killed"),
    "sleep": (fails(lambda: time.sleep(999)), "hang"),
    "spin": (fails(spin), "hang"),
    "poll": (fails(poll), "hang"),
    "deadlock": (fails(deadlock), "hang"),
}

if __name__ == "__main__":
    (HEALTHY.get(sys.argv[1]) or FAULTS[sys.argv[1]][0])()
