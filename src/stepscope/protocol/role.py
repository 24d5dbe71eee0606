"""This process's part in its job, as far as its start has shown it."""

import os
import sys
from posix import readlink

from stepscope.util.environment import ROLE
from stepscope.util.signal_errors import ignoring

RAYS_DRIVER = "driver"
_LONGEST = 60
# Their programs start a job's processes, or work for torch or for us.
_NOT_OF_THE_JOB = (
    *("accelerate", "compile_worker", "deepspeed", "launch", "launcher", "pip", "ray"),
    *("stepscope", "torch", "torchrun", "wandb"),
)
# What these start works for the process that starts it, and has no role of its own.
START_HELPERS = (
    *(
        "loky",
        "joblib",
        "multiprocessing.managers",
        "stepscope.util.process_pool",
        "torch._inductor",
    ),
    *("torch.distributed.checkpoint", "torch.utils.data", "torchdata"),
)


class Role:
    def __init__(self) -> None:
        # A fork keeps this, and so knows from which process it descends.
        self.armed_in = os.getpid()
        # Ray's driver, or a worker's actor class or first task; and the name of its job.
        self.in_ray = self.ray_job = ""
        # The rank and the process group that this process had from its parent.
        self.inherited: tuple[str | None, object] = os.environ.get("RANK"), None

    @property
    def given(self) -> str:
        return clean_name(os.environ.get(ROLE, ""))


role = Role()


def parent_in_multiprocessing() -> int | None:
    parent = getattr(sys.modules.get("multiprocessing.process"), "_parent_process", None)
    return None if parent is None else int(parent.pid)


def program() -> str:
    """Returns the script's path, or the module's name.

    Python's own start-up does not have it in argv.
    """
    arguments = getattr(sys, "argv", None) or [""]
    if arguments[0] == "-m":
        return sys.orig_argv[-len(arguments)].removeprefix("-m")
    return str(arguments[0])


def program_name(path: str) -> str:
    *folders, name = path.removesuffix(".py").split("/")
    name = folders[-1] if name == "__main__" and folders else name
    return "python" if name in ("", "-", "-c") else name


def runs_a_tool(path: str) -> bool:
    """Tells a launcher, a compile worker and the like. A file of the user's may have any name."""
    if path.endswith(".py") and "-packages/" not in path:
        return path == f"{os.path.dirname(os.path.dirname(__file__))}/__main__.py"
    package = path.rpartition("-packages/")[2] if "-packages/" in path else path.rpartition("/")[2]
    return path in ("", "-", "-c") or package.replace("/", ".").split(".")[0] in _NOT_OF_THE_JOB


def runs_a_script(path: str) -> bool:
    """Tells a file of the user's from an installed program."""
    return path.endswith(".py") and "-packages/" not in path and not runs_a_tool(path)


def clean_name(text: str) -> str:
    return "".join(filter(str.isprintable, text)).strip()[:_LONGEST]


def _user_namespace() -> str | None:
    with ignoring(OSError):
        return readlink("/proc/self/ns/user")
    return None


_FUNCTIONS = [name for name, value in vars(os).items() if callable(value)]
_AT_FIRST = _user_namespace()


def is_in_a_sandbox() -> bool:
    """Tells a process that has shut itself in, as one does before it runs code that a model wrote.

    It may run a model, but an agent could only fail there, and give us away.
    """
    return _user_namespace() != _AT_FIRST or None in map(vars(os).get, _FUNCTIONS)
