"""What a five-step window costs training: stepscope, stock torch.profiler and Kineto on demand.

Each figure is the median of fresh processes, run in turns. Pass --large for a tenfold trace.
"""

import json
import mmap
import os
import random
import re
import socket
import statistics
import struct
import sys
import tempfile
import threading
import time
from pathlib import Path

from common import agent, ask, child, print_machine, print_table, transformer_step

ROUNDS = 7


class Stock:
    """Driven as torch_npu drives its own: stop, export and free on the training thread."""

    def __init__(self, folder, steps, stacks):
        self.folder, self.left, self.stacks, self.pause = folder, steps, stacks, None

    def request(self):
        import torch

        self.profiler = torch.profiler.profile(record_shapes=True, with_stack=self.stacks)
        self.profiler.start()

    def done(self):
        self.left -= 1
        if self.left == 0:
            began = time.perf_counter()
            self.profiler.stop()
            self.profiler.export_chrome_trace(str(self.folder / "stock.trace.json"))
            self.profiler.profiler = self.profiler = None
            self.pause = time.perf_counter() - began
        return self.left <= 0


class Ours:
    def __init__(self, folder, steps, stacks, **more):
        self.folder = folder
        self.config = {"active": steps, "record_shapes": True, "with_stack": stacks} | more

    def request(self):
        ask(self.folder, prof_dir=str(self.folder), **self.config)

    def recording(self):
        return agent().runner.phase == "recording"

    def done(self):
        return agent().runner.windows_opened and not agent().runner.unfinished

    @property
    def pause(self):
        return json.loads(next(self.folder.glob("*/*.manifest")).read_text())["pause_ms"] / 1e3


class OnDemand:
    """Answers Kineto's polls as dynolog would, on a socket in the private folder."""

    pause = None

    def __init__(self, folder, steps, stacks):
        self.folder, self.waiting = folder, False
        self.config = (
            f"ACTIVITIES_LOG_FILE={folder}/demand.trace.json\nPROFILE_START_ITERATION=0\n"
            f"PROFILE_START_ITERATION_ROUNDUP=1\nACTIVITIES_ITERATIONS={steps}\n"
            f"PROFILE_REPORT_INPUT_SHAPES=true\nPROFILE_WITH_STACK={str(stacks).lower()}\n"
        ).encode()
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.socket.bind(str(folder / "dynolog"))
        threading.Thread(target=self.serve, daemon=True).start()

    def serve(self):
        while True:
            message, sender = self.socket.recvfrom(4096)
            if message[8:11] == b"req":
                answer, self.waiting = self.config if self.waiting else b"", False
                self.socket.sendto(struct.pack("Q32s", len(answer), b"req") + answer, sender)

    def request(self):
        self.waiting = True

    def done(self):
        return any(self.folder.glob("demand.trace*.json"))


SUBJECTS = {
    "stock torch.profiler": Stock,
    "Kineto on demand": OnDemand,
    "stepscope": Ours,
    "stepscope, stock close": lambda *arguments: Ours(*arguments, close="stock"),
}


def measure(name, folder, steps, stacks):
    folder = Path(folder)
    subject = SUBJECTS[name](folder, int(steps), stacks == "True")
    step = transformer_step()
    # The request comes at a random point of either poller's cycle.
    until = time.perf_counter() + 2 + random.uniform(0, 5 if name == "Kineto on demand" else 0.5)
    before = []
    while time.perf_counter() < until:
        before.append(step())
    asked, spans = time.time(), []
    subject.request()
    finished = False
    while not finished:
        began = time.time()
        step()
        finished = subject.done()
        spans.append((began, time.time()))
    # Frees may still be going on, so the next steps count too.
    tail = [step() for _ in range(20)]
    after = [step() for _ in range(40)]
    trace = next(folder.glob("**/*trace*.json"))
    opened, closed = recorded_span(trace)
    ahead = before + [end - began for began, end in spans if end < opened]
    normal = statistics.mean(ahead[-40:] + after)
    walls = [end - began for began, end in spans if end >= opened] + tail
    return {
        "pause": subject.pause,
        "worst": max([end - began for began, end in spans if end >= closed] + tail),
        "normal": normal,
        "lost": sum(walls) - normal * len(walls),
        "opened": opened - asked,
        "bytes": trace.stat().st_size,
    }


def recorded_span(trace):
    """When the first operator began and the last one, on the wall clock."""
    with open(trace, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as text:
        base = int(re.search(rb'"baseTimeNanoseconds": (\d+)', text)[1]) / 1e9
        starts = [float(ts) for ts in re.findall(rb'"cat": "cpu_op",[^{]*?"ts": ([\d.]+)', text)]
    return base + min(starts) / 1e6, base + max(starts) / 1e6


def measure_light(folder):
    """Recorded and plain steps take turns, so that drift in the machine's speed cancels out."""
    step, times = transformer_step(), {"plain": [], "light": [], "full": []}
    step()
    for detail in ("light", "light", "light", "full") * 3:
        times["plain"] += [step() for _ in range(15)]
        subject, opened = (
            Ours(Path(folder), 15, False, detail=detail),
            agent().runner.windows_opened,
        )
        subject.request()
        while agent().runner.windows_opened == opened or agent().runner.unfinished:
            recording, took = subject.recording(), step()
            if recording:
                times[detail].append(took)
    return {name: statistics.median(values) for name, values in times.items()}


def environment(name, folder):
    if name == "Kineto on demand":
        return {"KINETO_USE_DAEMON": 1, "KINETO_IPC_SOCKET_DIR": folder, "STEPSCOPE_DISABLE": 1}
    return {"PROF_CONFIG_PATH": folder} if name.startswith("stepscope") else {}


def compare(names, steps, stacks, rounds):
    runs = {name: [] for name in names}
    for name in names * rounds:
        with tempfile.TemporaryDirectory() as folder:
            arguments = ("measure", name, folder, steps, stacks)
            runs[name].append(child("window.py", *arguments, **environment(name, folder)))

    def median(name, key):
        values = [run[key] for run in runs[name]]
        return None if None in values else statistics.median(values)

    for name in names:
        pause, lost = median(name, "pause"), [run["lost"] for run in runs[name]]
        yield (
            f"{name}{', stacks' if stacks else ''}",
            f"{median(name, 'bytes') / 1e6:.0f} MB",
            "-" if pause is None else f"{pause * 1e3:.2f} ms",
            f"{median(name, 'worst') * 1e3:.0f} ms ({median(name, 'normal') * 1e3:.0f})",
            f"{statistics.median(lost):.2f} s ({min(lost):.2f} to {max(lost):.2f})",
            f"{statistics.median(lost) / median(names[0], 'lost'):.2f}",
            "-" if name.startswith("stock") else f"{median(name, 'opened'):.2f} s",
        )


def main():
    print_machine()
    header = [
        "",
        "Trace",
        "Pause at close",
        "Longest step from then on (normal)",
        "Training time lost",
        "Of stock's",
        "Opens after",
    ]
    if "--large" in sys.argv:
        print_table(header, compare(["stock torch.profiler", "stepscope"], 50, False, 1))
        return
    for stacks in (False, True):
        print_table(header, compare(list(SUBJECTS), 5, stacks, int(os.getenv("ROUNDS", ROUNDS))))
    with tempfile.TemporaryDirectory() as folder:
        times = child("window.py", "measure_light", folder, PROF_CONFIG_PATH=folder)
    rows = [
        (name, f"{s * 1e3:.1f} ms", f"{s / times['plain'] - 1:+.1%}") for name, s in times.items()
    ]
    print_table(["Step", "Median", "Cost"], rows)


if __name__ == "__main__":
    if sys.argv[1:2] and sys.argv[1].startswith("measure"):
        print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])), flush=True)
        os._exit(0)  # Kineto's on-demand threads can hang an ordinary exit.
    main()
