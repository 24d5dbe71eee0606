"""Names the role of a process from outside, as `runtime.identity` does from inside."""

from stepscope import classify
from stepscope.base import processes
from stepscope.base.role import START_HELPERS, clean_name, program_name
from stepscope.classify import Origin, Stack
from stepscope.host import lineage
from stepscope.monitor.outsiders.finder import Found
from stepscope.runtime.identity import without_its_number

_BEFORE_THE_ENTRY = ("multiprocessing.process", "torch.multiprocessing.spawn")


def is_a_helper(stack: Stack) -> bool:
    """Tells a child that a library has started for its own needs, by that call or by its loop."""
    before_its_work = stack[: len(stack) - len(_from_the_entry(stack)) + 1]
    return any(frame.module.startswith(START_HELPERS) for frame in before_its_work)


def role_of(found: Found, stack: Stack) -> str | None:
    """None for a child of multiprocessing that has yet to reach its function.

    The stack is empty if it cannot be read.
    """
    called = _from_the_entry(stack) if found.is_a_child else ()
    if stack and not called and lineage.is_spawned(found.words):
        return None
    if found.given or found.in_ray:
        return found.given or clean_name(found.in_ray)
    title = without_its_number(lineage.title_in(found.words).rpartition("::")[2])
    if called:
        return clean_name(_entry(found, called, title))
    if found.is_a_child and not title:
        return "worker"
    return clean_name(title or program_name(lineage.program_in(found.words)))


def _from_the_entry(stack: Stack) -> Stack:
    own = classify.in_its_own_process(stack)
    if not own or own[0].module not in _BEFORE_THE_ENTRY:
        return ()
    first = next((n for n, f in enumerate(own) if f.module not in _BEFORE_THE_ENTRY), len(own))
    return own[first:]


def _entry(found: Found, called: Stack, title: str) -> str:
    """A library's function says less than its title for the process."""
    frame = called[0]
    *owners, name = frame.function.split(".")
    if name == "run" and owners and owners[-1] != "<locals>":
        return owners[-1]
    if name.startswith("<"):
        return title or "Process"
    if classify.origin(frame) is Origin.USER:
        return name
    if frame.module == "concurrent.futures.process":
        return "ProcessPoolExecutor"
    if frame.module == "multiprocessing.pool":
        spawns = "Fork" if processes.is_a_fork(found.pid) else "Spawn"
        return ("ForkServer" if lineage.is_a_fork_server(found.words) else spawns) + "PoolWorker"
    return title or name
