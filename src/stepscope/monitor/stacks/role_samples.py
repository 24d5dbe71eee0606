"""Turns a sample into a look for the role log, and picks moments that all processes share."""

import math
import time
import zlib
from collections.abc import Iterable
from typing import NamedTuple

from stepscope import classify
from stepscope.classify import Origin, Stack
from stepscope.monitor.stacks.source import Frames
from stepscope.store.role_log import WorkState
from stepscope.store.samples import ThreadState

_SHORTEST_SLOT_S = 0.125


class ThreadSnapshot(NamedTuple):
    stack: Stack
    state: int


def at_work(
    main: ThreadSnapshot, others: Iterable[ThreadSnapshot], frames: Frames, *, takes_steps: bool
) -> tuple[WorkState, Stack]:
    """Tells whether a process works, and where.

    A server's main thread waits while another works, so that one then stands for the process.

    If all wait, it is the one that is deepest in the user's code, where a request may be stuck.
    """
    found, stack = _doing(main, frames), main.stack
    for thread in others if found is WorkState.WAITING else ():
        if not _serves_the_job(thread, frames):
            continue
        its = _doing(thread, frames)
        is_deeper = not takes_steps and _own_depth(thread.stack) > _own_depth(stack)
        if its is not WorkState.WAITING or (found is WorkState.WAITING and is_deeper):
            found, stack = its, thread.stack
        if found is WorkState.WORKING:
            break
    stack = classify.in_its_own_process(classify.without_ours(stack))
    # One frame of the model shows that it runs, and the rest would only fill the log.
    return found, stack[: len(classify.outside_the_model(stack)) + 1]


def _own_depth(stack: Stack) -> int:
    return sum(classify.origin(f) is Origin.USER for f in classify.in_its_own_process(stack))


def _doing(thread: ThreadSnapshot, frames: Frames) -> WorkState:
    if not (stack := classify.without_ours(thread.stack)):
        return WorkState.WAITING
    is_own = classify.origin(leaf := stack[-1]) in (Origin.USER, Origin.PACKAGE)
    line = frames.text(leaf) if is_own else ""
    polls = "sleep" in line and leaf.line in frames.outline(leaf.file).polls
    return classify.doing(stack, thread.state, line, polls=polls)


def may_serve_the_job(stack: Stack) -> bool:
    is_ours = not stack or classify.package(stack[0]) == "stepscope"
    return not is_ours and any(classify.origin(f) in (Origin.USER, Origin.PACKAGE) for f in stack)


def _serves_the_job(thread: ThreadSnapshot, frames: Frames) -> bool:
    # A library's own threads, and one that only wakes now and then, do not.
    if not may_serve_the_job(thread.stack):
        return False
    origins, leaf = set(map(classify.origin, thread.stack)), thread.stack[-1]
    if thread.state in (ThreadState.PYTHON, ThreadState.NATIVE):
        return True
    rests = "sleep" in frames.text(leaf) and leaf.line in frames.outline(leaf.file).rests
    return Origin.USER in origins and not rests


def until_the_next_moment_s(period_s: float) -> float:
    """Returns the time until all processes are next sampled.

    The moments follow from the clock alone, so every node takes the same ones.

    Each slot has one at random. A slot of twice the length takes that of one of its halves, so
    monitors with different periods still meet.
    """
    now, level = time.time(), max(round(math.log2(period_s / _SHORTEST_SLOT_S)), 0)
    first = int(now / _SHORTEST_SLOT_S) >> level
    moments = (_moment(slot, level) for slot in (first, first + 1))
    return next(moment for moment in moments if moment > now) - now


def _moment(slot: int, level: int) -> float:
    chance = zlib.crc32(hex(slot * 0x9E3779B97F4A7C15 + level).encode()) / 2**32
    if level:
        return _moment(2 * slot + (chance > 0.5), level - 1)
    return (slot + chance) * _SHORTEST_SLOT_S
