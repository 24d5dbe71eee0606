"""Rank and job identity, from torch.distributed or else from the launcher."""

import json
import os
import re
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from itertools import pairwise, takewhile
from typing import Any

from stepscope.procfs import processes
from stepscope.protocol.role import (
    RAYS_DRIVER,
    clean_name,
    parent_in_multiprocessing,
    program,
    program_name,
    role,
    runs_a_script,
)
from stepscope.util import environment
from stepscope.util.signal_errors import ignoring

# Which processes have started one another as parts of one job, as /proc shows it.


_OPTIONS_WITH_A_VALUE = ("-W", "-X", "--check-hash-based-pycs")


def own_lineage() -> list[int]:
    """Returns this process, and then its ancestors up to the first of its job.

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
    """Returns the title that a process has given itself, such as `VLLM::EngineCore_DP0`."""
    return words[0] if len(words) == 1 and "python" not in words[0].rpartition("/")[2] else ""


# (rank, world size, local size), nearest launcher first: torchrun may itself run under Slurm.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    # An sbatch script has SLURM_PROCID too, but only srun's tasks have the step's variables.
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE"),
)
_POD_ENDING = re.compile(r"(-(master|worker|node))?(-\d+)*(-[b-df-hj-np-tv-z2-9]{5})?$")


@dataclass(frozen=True)
class Identity:
    host: str
    pid: int
    job: str
    rank: int = 0
    world_size: int = 1
    local_size: int = 1
    restart: int = 0
    # torchrun's number for the node; one host may run several.
    group: str = ""
    known_as: str = ""
    role: str = ""
    # The user has given it, in STEPSCOPE_ROLE.
    names_a_role: bool = False
    # The same for all its ranks, and another for each other group of the job.
    peers: str = ""
    ray_job: str = ""
    is_a_worker: bool = False

    @property
    def name(self) -> str:
        return f"{self.host}-{self.pid}"


def process_group() -> Any:
    """Returns torch.distributed, if the job has set it up."""
    distributed = sys.modules.get("torch.distributed")
    # It lacks the function in a build without it, and while another thread is importing it.
    return distributed if getattr(distributed, "is_initialized", lambda: False)() else None


def identify(environ: Mapping[str, str], *, trains: bool = True) -> Identity:
    host, pid = os.uname().nodename, os.getpid()
    rank, world_size, local_size = 0, 1, None
    environ, distributed = _its_own(environ, process_group(), trains=trains)
    for names in _LAUNCHERS:
        found_rank, found_size, found_local = (_leading_number(environ.get(n)) for n in names)
        if found_rank is not None and (found_size or names[0] == "RANK"):
            rank, world_size, local_size = found_rank, found_size or 1, found_local
            break
    if distributed:
        rank, world_size = distributed.get_rank(), distributed.get_world_size()
    job = _job_name(environ, world_size) or f"{host}-{pid}"
    local_size = local_size or _leading_number(environ.get("RAY_LOCAL_WORLD_SIZE"))
    name = role.given or clean_name(role.in_ray or _entry() or program_name(program()))
    peers = job if job.startswith(("torchrun-", "mpi-")) else f"{job} {name} {_meets_at(environ)}"
    script = role.in_ray if "/ray/" in program() else program_name(program())
    return Identity(
        host=host,
        pid=pid,
        job=job,
        rank=rank,
        world_size=world_size,
        # A launcher that does not tell is taken to fill nodes of eight devices.
        local_size=local_size or min(world_size, 8),
        restart=_leading_number(environ.get("TORCHELASTIC_RESTART_COUNT")) or 0,
        group=environ.get("GROUP_RANK", ""),
        known_as=known_as(script, environ, host),
        role=name,
        names_a_role=bool(role.given),
        peers=peers if world_size > 1 else f"{job} {host}-{pid}",
        ray_job=role.ray_job,
        is_a_worker=parent_in_multiprocessing() is not None or role.in_ray not in ("", RAYS_DRIVER),
    )


def _meets_at(environ: Mapping[str, str]) -> str:
    return f"{environ.get('MASTER_ADDR')}:{environ.get('MASTER_PORT')}"


def _entry() -> str:
    """Names what multiprocessing has started here.

    A library's function says less than its name for the process, as in `EngineCore_0`.
    """
    if parent_in_multiprocessing() is None:
        return ""
    child = sys.modules["multiprocessing.process"].current_process()
    target = getattr(child, "_target", None)
    if getattr(target, "__module__", "") == "torch.multiprocessing.spawn":
        target = child._args[0]
    while isinstance(target, partial):
        target = target.func
    if target is None:
        return type(child).__name__
    file = getattr(getattr(target, "__code__", None), "co_filename", "")
    name = str(getattr(target, "__name__", "<"))
    if "/lib/python" not in file and "-packages/" not in file and not name.startswith("<"):
        return name
    if getattr(target, "__module__", "") == "concurrent.futures.process":
        return "ProcessPoolExecutor"
    named = without_its_number(str(child.name))
    return name if named.endswith("Process") and name[0] not in "<_" else named


def without_its_number(name: str) -> str:
    return re.sub(r"(?:[-_ :]?(?:DP)?\d)+$", "", name)


def known_as(script: str, environ: Mapping[str, str], host: str) -> str:
    """Names a job as its scheduler does.

    A pod's host name is its own, which is its job's with a number or a random ending.
    """
    if known := list(filter(None, map(environ.get, ("SLURM_JOB_ID", "SLURM_JOB_NAME")))):
        return f"{script} (Slurm {', '.join(known)})"
    if "KUBERNETES_SERVICE_HOST" in environ:
        return f"{script} (Kubernetes {_POD_ENDING.sub('', host)})"
    return script


def _its_own(
    environ: Mapping[str, str], distributed: Any, *, trains: bool
) -> tuple[Mapping[str, str], Any]:
    """Leaves out the rank of whichever process has started Ray, or has started this worker."""
    foreign: tuple[str, ...] = ()
    if role.ray_job:
        environ = {**environ, "RAY_JOB_ID": role.ray_job.split("-")[1]}
        foreign = ("OMPI_", "PMIX_", "SLURM_")
    if parent_in_multiprocessing() is not None and not trains:
        rank, group = role.inherited
        if environ.get("RANK") == rank:
            foreign = ("OMPI_COMM_", "RANK", "SLURM_PROCID")
        distributed = None if distributed and distributed.group.WORLD is group else distributed
    own = {name: text for name, text in environ.items() if not name.startswith(foreign)}
    return own, distributed


def job_on_this_node(environ: Mapping[str, str]) -> str:
    """Names this process's job as all of its processes here do, and none of another job."""
    if role.ray_job:
        return role.ray_job
    lineage = own_lineage()
    launcher = _job_name({name: text for name, text in environ.items() if name != "RAY_JOB_ID"}, 1)
    sizes = (_leading_number(environ.get(names[1])) for names in _LAUNCHERS)
    has_peers = (next(filter(None, sizes), None) or 1) > 1
    if has_peers and (launcher or ("MASTER_PORT" in environ and len(lineage) == 1)):
        return f"{launcher} {_meets_at(environ)} {environ.get('GROUP_RANK')}"
    return processes.unique_name(lineage[-1])


def _job_name(environ: Mapping[str, str], world_size: int) -> str | None:
    if environ.get("TORCHELASTIC_RUN_ID", "none") != "none":
        return f"torchrun-{environ['TORCHELASTIC_RUN_ID']}"
    if "MASTER_ADDR" in environ and "TORCHELASTIC_RUN_ID" in environ:
        return f"torchrun-{environ['MASTER_ADDR']}:{environ.get('MASTER_PORT')}"
    if mpi_job := environ.get("PMIX_NAMESPACE") or environ.get("OMPI_MCA_ess_base_jobid"):
        return f"mpi-{mpi_job}"
    if "SLURM_STEP_NUM_TASKS" in environ:
        return f"slurm-{environ.get('SLURM_JOB_ID')}.{environ.get('SLURM_STEP_ID')}"
    if "RAY_JOB_ID" in environ:
        return f"ray-{environ['RAY_JOB_ID']}"
    if world_size == 1:
        return None
    if "MASTER_ADDR" in environ:
        return f"{environ['MASTER_ADDR']}:{environ.get('MASTER_PORT')}"
    return f"of-{world_size}-ranks"


def _leading_number(text: str | None) -> int | None:
    # Slurm writes eight tasks on each of two nodes as `8(x2)`.
    digits = (text or "").strip().replace(",", "(").partition("(")[0]
    return int(digits) if digits.isdecimal() else None


def new_run_name() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}"


def distributed_info(identity: Identity) -> dict[str, Any]:
    """Returns the trace's `distributedInfo`, without which multi-rank tools cannot read it."""
    info: dict[str, Any] = {"rank": identity.rank, "world_size": identity.world_size}
    if distributed := process_group():
        info["backend"] = str(distributed.get_backend())
        with ignoring(AttributeError, KeyError, RuntimeError, ValueError):
            groups = distributed.distributed_c10d._get_all_pg_configs()
            info |= {
                "pg_count": len(groups),
                "pg_config": json.loads(json.dumps(groups, default=str)),
            }
    return info
