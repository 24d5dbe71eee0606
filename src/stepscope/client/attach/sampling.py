"""Samples a job from outside, and saves a file of samples for each rank."""

import math
import os
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from stepscope import classify
from stepscope.analysis.model.trace import Numbering
from stepscope.client.attach import permission, py_spy, roles
from stepscope.client.attach.facts import Tree
from stepscope.errors import StepscopeError
from stepscope.host.frames import Frames
from stepscope.store import capture, samples
from stepscope.store.files import encode_document, write_atomically
from stepscope.store.samples import Loader, Outside, Period, Process, Samples

# Samples a second: of one process, and of all together, which bounds the cores that we take.
_FASTEST, _SLOWEST, _IN_ALL = 60, 10, 400
_TOO_FEW = 0.8
_FROM_OUTSIDE = (
    "These are samples from outside. They have no steps, operators or settings, and garbage "
    "collection counts as the line that set it off. A capture of an armed job sees more."
)


def sample(
    pid: int, seconds: float, folder: Path, on_progress: Callable[[float, str], None]
) -> None:
    permission.check(pid)
    if any(folder.glob("rank*")):
        raise StepscopeError(f"{folder} holds a capture already. Name another with --out.")
    is_new = not folder.exists()
    capture.check_writable(folder, None)
    try:
        for rank, document in _by_rank(pid, math.ceil(seconds), on_progress).items():
            write_atomically(folder / f"rank{rank}{samples.SUFFIX}", encode_document(document))
    finally:
        if is_new and not any(folder.iterdir()):
            folder.rmdir()


def _by_rank(
    root: int, seconds: int, on_progress: Callable[[float, str], None]
) -> dict[int, Samples]:
    tree, began, used_s = Tree(root), time.monotonic(), sum(os.times()[:4])
    rate = max(min(_IN_ALL // len(tree.parents), _FASTEST), _SLOWEST)

    def meanwhile() -> None:
        tree.look()
        on_progress(min((time.monotonic() - began) / seconds, 1), f"sampling process {root}")

    threads: dict[int, list[py_spy.Thread]] = {}
    for thread in py_spy.record(root, seconds, rate, meanwhile):
        if thread.pid in tree.facts and any(thread.stacks):
            threads.setdefault(thread.pid, []).append(thread)
    used_s = sum(os.times()[:4]) - used_s
    seen = {pid: _seen(pid, tree, its) for pid, its in threads.items()}
    if not (ranks := roles.ranks_among(seen, tree.parents)):
        raise StepscopeError(f"neither process {root} nor any below it runs a Python script.")
    by_rank, size = roles.numbered(ranks, seen)
    notes = [_FROM_OUTSIDE]
    if size is None:
        notes.append("No launcher's variable tells the ranks, so they are in the order of pids.")
    elif size > len(ranks):
        notes.append(f"Only {len(ranks)} of the job's {size} ranks are below process {root}.")
    found = {}
    for rank, pid in by_rank.items():
        facts, period = tree.facts[pid], tree.facts[pid].period(used_s)
        workers = {
            worker
            for worker, it in seen.items()
            if it.is_a_worker
            and [pid]
            == [each for each in roles.ancestors(worker, tree.parents) if each in ranks][:1]
        }
        count = len(_main(threads[pid]).stacks)
        each_us = (period.end_ns - period.start_ns) // 1000 // count
        job = _process(threads[pid], facts.frames, period, each_us)
        texts = {(frame.file, frame.line): facts.frames.text(frame) for frame in job.frames}
        waits = [place for place, text in texts.items() if ".wait()" in text]
        syncs = [place for place, text in texts.items() if classify.is_a_sync(text)]
        missed = f"Only {count} of {seconds * rate} samples could be read, so shares may be off."
        found[rank] = Samples(
            version=samples.VERSION,
            job=job,
            loop=[],
            periods=[period],
            collections_ns=[],
            workers=[_process([_main(threads[w])], facts.frames, period, each_us) for w in workers],
            loaders=[Loader("", max(len(workers & s) for s in tree.alive), None, True, False)],
            settings=replace(facts.settings, local_ranks=len(ranks)),
            without_steps=True,
            notes=notes + [missed] * (count < _TOO_FEW * seconds * rate),
            outside=Outside(size or len(ranks), waits, syncs),
        )
    return found


def _main(threads: list[py_spy.Thread]) -> py_spy.Thread:
    return max(threads, key=lambda t: (t.native_id == t.pid, t.name == "MainThread", len(t.stacks)))


def _seen(pid: int, tree: Tree, threads: list[py_spy.Thread]) -> roles.Seen:
    facts = tree.facts[pid]
    usual = Counter(_main(threads).stacks).most_common(1)[0][0]
    distinct = {stack for thread in threads for stack in thread.stacks}
    stacks = {tuple(map(facts.frames.of, stack)) for stack in distinct}
    return roles.Seen(facts.environ, facts.has_torch, stacks, tuple(map(facts.frames.of, usual)))


def _process(threads: list[py_spy.Thread], frames: Frames, period: Period, each_us: int) -> Process:
    numbers, stacks, main = Numbering(), Numbering(), _main(threads)
    count = max(len(thread.stacks) for thread in threads)
    length_ns = period.end_ns - period.start_ns
    listed = [
        samples.Thread(
            f"{thread.name or 'thread'} ({thread.native_id or index})",
            thread is main,
            list(range(len(thread.stacks))),
            [stacks[tuple(numbers[frames.of(call)] for call in stack)] for stack in thread.stacks],
            list(map(int, thread.states)),
        )
        for index, thread in enumerate(threads)
    ]
    return Process(
        pid=main.pid,
        frames=list(numbers),
        stacks=list(map(list, stacks)),
        time_ns=[period.start_ns + length_ns * n // count for n in range(count)],
        weight_us=[each_us] * count,
        threads=listed,
    )
