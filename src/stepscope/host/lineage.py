"""Which processes have started one another as parts of one job, as /proc shows it."""

import os
from itertools import pairwise, takewhile

from stepscope.base import environment, processes
from stepscope.base.role import parent_in_multiprocessing, role, runs_a_script
from stepscope.base.signal_errors import ignoring

_OPTIONS_WITH_A_VALUE = ("-W", "-X", "--check-hash-based-pycs")


def own_lineage() -> list[int]:
    """This process, and then its ancestors up to the first of its job.

    A shell, a launcher or a notebook's server ends it, since those start unrelated jobs too.
    """
    chain = [os.getpid(), *processes.ancestors(os.getpid())]
    known = (role.armed_in, parent_in_multiprocessing())
    count = 1 + max((chain.index(pid) for pid in known if pid in chain), default=0)
    return chain[:count] + list(takewhile(_starts_parts_of_its_job, chain[count:]))


def _starts_parts_of_its_job(pid: int) -> bool:
    with ignoring(OSError):
        words = processes.command(pid)
        return is_armed(pid) and (runs_a_script(program_in(words)) or is_spawned(words))
    return False


def is_armed(pid: int) -> bool:
    environ = processes.environ(pid)
    is_asked = any(map(environ.get, environment.SWITCHES))
    return runs_python(pid) and is_asked and not environment.disabled(environ)


def runs_python(pid: int) -> bool:
    return os.path.basename(os.readlink(f"/proc/{pid}/exe")).startswith("python")


def is_spawned(words: list[str]) -> bool:
    """Tells the command line of multiprocessing's children, and of its fork server."""
    return "--multiprocessing-fork" in words or is_a_fork_server(words)


def is_a_fork_server(words: list[str]) -> bool:
    return any("from multiprocessing.forkserver import main" in word for word in words)


def program_in(words: list[str]) -> str:
    """Gives what `base.role.program` would in the process with that command line."""
    for before, word in pairwise(words):
        if before == "-m" or word == "-c":
            return word
        if word.startswith("-m") and word != "-m":
            return word.removeprefix("-m")
        if not word.startswith("-") and before not in _OPTIONS_WITH_A_VALUE:
            return word
    return ""


def command_in(words: list[str]) -> list[str]:
    """Gives the program and its arguments, without Python's own."""
    program = program_in(words)
    at = next((n for n, word in enumerate(words) if n and word in (program, f"-m{program}")), None)
    return words if at is None else [program, *words[at + 1 + (program == "-c") :]]


def title_in(words: list[str]) -> str:
    """Of a process that has given itself one, such as `VLLM::EngineCore_DP0`."""
    return words[0] if len(words) == 1 and "python" not in words[0].rpartition("/")[2] else ""
