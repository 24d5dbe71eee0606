"""Samples a job from outside, and saves a file of samples for each rank."""

import math
import os
import re
import shutil
import subprocess
import sysconfig
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
from msgspec import Struct

from stepscope import classify
from stepscope.analysis.model.trace import Numbering
from stepscope.attach.tree import (
    ProcessTraits,
    Tree,
    ancestors,
    check_permission,
    number_ranks,
    permission_refusal,
    ranks_among,
)
from stepscope.errors import StepscopeError
from stepscope.monitor.stacks.source import CallSite, Frames
from stepscope.store import capture, samples
from stepscope.store.files import encode_document, write_atomically
from stepscope.store.samples import AttachFacts, Loader, Process, SampledSteps, Samples, ThreadState

# Runs py-spy, which reads stacks from a process's memory and never stops it.
#
# It writes no thread's state. So three of them run: for all threads, for those that run, and for
# the one with the GIL. How often each finds a line tells what that line does.


_KINDS = {"all": ["--idle"], "running": [], "gil": ["--gil", "--idle"]}
_THREAD = re.compile(r'Process (\d+) Thread (\w+) "(.*)"', re.DOTALL)
_DENIED = re.compile(r"Permission Denied|Operation not permitted", re.IGNORECASE)


Stack = tuple[CallSite, ...]


@dataclass
class SpiedThread:
    pid: int
    name: str
    # None before Python 3.11, where only a stopped process would tell.
    native_id: int | None
    stacks: list[Stack]
    states: list[ThreadState]


class _Frame(Struct):
    name: str
    file: str
    line: int


class _Profile(Struct):
    name: str
    samples: list[list[int]]


class _Speedscope(Struct):
    shared: dict[str, list[_Frame]]
    profiles: list[_Profile]


def _record_with_py_spy(
    pid: int, seconds: int, rate: int, meanwhile: Callable[[], None]
) -> list[SpiedThread]:
    """Samples the process and all below it. `meanwhile` is called a few times a second."""
    places = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    if (program := shutil.which("py-spy", path=places)) is None:
        raise StepscopeError("attach needs py-spy, the extra named attach: pip install py-spy")
    common = [program, "record", "--pid", str(pid), "--subprocesses", "--nonblocking"]
    common += ["--duration", str(seconds), "--rate", str(rate)]
    common += ["--full-filenames", "--format", "speedscope"]
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stops:
        running = []
        for kind, options in _KINDS.items():
            log = stops.enter_context(open(f"{folder}/{kind}.log", "wb"))
            command = [*common, *options, "--output", f"{folder}/{kind}"]
            running.append(stops.enter_context(subprocess.Popen(command, stdout=log, stderr=log)))
            stops.callback(running[-1].kill)
        for process in running:
            while process.poll() is None:
                meanwhile()
                with suppress(subprocess.TimeoutExpired):
                    process.wait(0.25)
        everything, on_a_core, with_the_gil = (_read(pid, Path(folder, kind)) for kind in _KINDS)
    threads = []
    for (its_pid, ident, name), stacks in everything.items():
        native_id = int(ident) if ident.isdecimal() else None
        active, holding = (
            each.get((its_pid, ident, name), []) for each in (on_a_core, with_the_gil)
        )
        knows = native_id is not None and _shares_our_pids(its_pid)
        states = _states(stacks, active if knows else None, holding)
        threads.append(SpiedThread(its_pid, name, native_id, stacks, states))
    return threads


def _shares_our_pids(pid: int) -> bool:
    # Otherwise py-spy looks for a thread under the wrong id, and takes it to run.
    with suppress(OSError):
        return os.readlink(f"/proc/{pid}/ns/pid") == os.readlink("/proc/self/ns/pid")
    return True


def _read(pid: int, path: Path) -> dict[tuple[int, str, str], list[Stack]]:
    if not path.exists():
        said = path.with_suffix(".log").read_text(errors="replace")
        if _DENIED.search(said):
            raise permission_refusal(pid)
        why = said.rpartition("Error: ")[2].strip().partition("\n")[0]
        raise StepscopeError(f"py-spy cannot sample process {pid}: {why}")
    document = msgspec.json.decode(path.read_bytes(), type=_Speedscope)
    calls = [CallSite(frame.name, frame.file, frame.line) for frame in document.shared["frames"]]
    found = {}
    for profile in document.profiles:
        if match := _THREAD.fullmatch(profile.name):
            # Frames with no file are py-spy's names for the processes.
            stacks = [tuple(calls[n] for n in row if calls[n].file) for row in profile.samples]
            found[int(match[1]), match[2], match[3]] = stacks
    return found


def _states(
    stacks: list[Stack], active: list[Stack] | None, holding: list[Stack]
) -> list[ThreadState]:
    # Each line's samples get its states in turn, in the shares that the three counts give.
    ran, held = (Counter(stack[-1:] for stack in each) for each in (active or [], holding))
    by_line = defaultdict(list)
    for index, stack in enumerate(stacks):
        by_line[stack[-1:]].append(index)
    states = [ThreadState.UNKNOWN] * len(stacks)
    for line, indices in by_line.items():
        python = _share(held[line], len(indices))
        running = max(_share(ran[line], len(indices)), python)
        for turn, index in enumerate(indices):
            if (position := (turn * 0.618034 + 0.5) % 1) < python:
                states[index] = ThreadState.PYTHON
            elif active is not None:
                states[index] = ThreadState.NATIVE if position < running else ThreadState.BLOCKED
    return states


def _share(part: int, whole: int) -> float:
    # The two were counted at different moments, so a small difference is chance.
    is_all = 2 * part >= whole and whole - part <= 2 * math.sqrt(whole + part)
    return 1 if is_all else part / whole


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
    check_permission(pid)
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

    threads: dict[int, list[SpiedThread]] = {}
    for thread in _record_with_py_spy(root, seconds, rate, meanwhile):
        if thread.pid in tree.facts and any(thread.stacks):
            threads.setdefault(thread.pid, []).append(thread)
    used_s = sum(os.times()[:4]) - used_s
    seen = {pid: _seen(pid, tree, its) for pid, its in threads.items()}
    if not (ranks := ranks_among(seen, tree.parents)):
        raise StepscopeError(f"neither process {root} nor any below it runs a Python script.")
    by_rank, size = number_ranks(ranks, seen)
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
            and [pid] == [each for each in ancestors(worker, tree.parents) if each in ranks][:1]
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
            notes=notes + ([missed] if count < _TOO_FEW * seconds * rate else []),
            outside=AttachFacts(size or len(ranks), waits, syncs),
        )
    return found


def _main(threads: list[SpiedThread]) -> SpiedThread:
    return max(threads, key=lambda t: (t.native_id == t.pid, t.name == "MainThread", len(t.stacks)))


def _seen(pid: int, tree: Tree, threads: list[SpiedThread]) -> ProcessTraits:
    facts = tree.facts[pid]
    usual = Counter(_main(threads).stacks).most_common(1)[0][0]
    distinct = {stack for thread in threads for stack in thread.stacks}
    stacks = {tuple(map(facts.frames.of, stack)) for stack in distinct}
    return ProcessTraits(facts.environ, facts.has_torch, stacks, tuple(map(facts.frames.of, usual)))


def _process(
    threads: list[SpiedThread], frames: Frames, period: SampledSteps, each_us: int
) -> Process:
    numbers, stacks, main = Numbering(), Numbering(), _main(threads)
    count = max(len(thread.stacks) for thread in threads)
    length_ns = period.end_ns - period.start_ns
    listed = [
        samples.SampledThread(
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
