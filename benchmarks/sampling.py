"""What a window's stack sampler adds to a step, and how near its shares are to the true ones.

Sampled and plain spells of a quarter of a second take turns in one process, since the machine's
own swings are larger than the effect.
"""

import statistics
import threading
import time
from contextlib import ExitStack

import torch
from common import print_machine, print_table, transformer_step

from stepscope.job.sampling.sampler import JOB_PERIOD_S, Sampler
from stepscope.util.threads import Thread

SPELL_S, SPELLS = 0.25, 80


def run_for(seconds, step, sampler=None):
    """Returns the mean time of a step."""
    done, count = [], 0

    def sample():
        with ExitStack() as undo:
            sampler.run(undo, lambda: not done)

    thread = sampler and Thread("sampler", sample)
    step()
    began = time.perf_counter()
    while (took := time.perf_counter() - began) < seconds:
        step()
        count += 1
    done.append(True)
    if thread:
        thread.join()
    return took / count


def new_sampler():
    return Sampler(threading.get_ident(), threading.get_native_id(), JOB_PERIOD_S)


def added(step):
    """Each spell has a new sampler, since its first samples are the most frequent."""
    ratios = [run_for(SPELL_S, step, new_sampler()) / run_for(SPELL_S, step) for _ in range(SPELLS)]
    error = 1.25 * statistics.stdev(ratios) / len(ratios) ** 0.5
    return f"{statistics.median(ratios) - 1:+.1%} (±{error:.1%})"


def spin(seconds):
    until = time.perf_counter() + seconds
    while time.perf_counter() < until:
        pass


def share_errors(seconds, matrix):
    """In points, for ten runs as long as a default capture."""
    spent = []

    def step():
        began = time.perf_counter()
        spin(seconds)
        spent.append(time.perf_counter() - began)
        return matrix @ matrix @ matrix

    for _ in range(10):
        spent.clear()
        sampler = new_sampler()
        step_s, process = run_for(4, step, sampler), sampler.process
        names = [process.frames[process.stacks[n][-1]].function for n in process.threads[0].stack]
        in_spin = sum(
            us for us, name in zip(process.weight_us, names, strict=True) if name == "spin"
        )
        true = statistics.fmean(spent) / step_s
        yield true, 100 * (in_spin / sum(process.weight_us) - true)


def main():
    print_machine()
    torch.set_num_threads(1)
    matrix = torch.randn(500, 500)
    steps = {
        "Large operators": lambda: matrix @ matrix,
        "Tiny operators": transformer_step(4),
        "Python alone": lambda: sum(n * n for n in range(50_000)),
    }
    print_table(["Step", "Added"], ((name, added(step)) for name, step in steps.items()))
    rows = []
    for seconds in (0.002, 0.03):
        true, errors = zip(*share_errors(seconds, matrix), strict=True)
        mean, worst = statistics.fmean(errors), max(errors, key=abs)
        rows.append((f"{seconds * 1e3:g} ms", f"{true[0]:.0%}", f"{mean:+.1f}", f"{worst:+.1f}"))
    print_table(["Function", "True share", "Mean error", "Worst of ten"], rows)


if __name__ == "__main__":
    main()
