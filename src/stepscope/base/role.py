"""This process's part in its job, as far as its start has shown it."""

import os
import sys

from stepscope.base.environment import ROLE

_LONGEST = 60
# Their programs start a job's processes, or work for torch or for us.
_NOT_OF_THE_JOB = (
    *("accelerate", "compile_worker", "deepspeed", "launch", "launcher", "pip", "ray"),
    *("stepscope", "torch", "torchrun", "wandb"),
)


class Role:
    def __init__(self) -> None:
        # Ray's actor class, or the function that multiprocessing or Ray has started.
        self.entry = ""
        # Processes that share one of these names belong to one job.
        self.ties: list[str] = []
        self.is_a_worker = self.starts_workers = False
        # The rank and the process group that a child of multiprocessing has from its parent.
        self.inherited: tuple[str | None, object] | None = None

    @property
    def given(self) -> str:
        return _clean(os.environ.get(ROLE, ""))

    @property
    def name(self) -> str:
        return self.given or _clean(self.entry or program_name())


role = Role()


def program() -> str:
    """The script's path, or the module's name. Python's own start-up does not have it in argv."""
    arguments = getattr(sys, "argv", None) or [""]
    if arguments[0] == "-m":
        return sys.orig_argv[-len(arguments)].removeprefix("-m")
    return str(arguments[0])


def program_name() -> str:
    *folders, name = program().removesuffix(".py").split("/")
    name = folders[-1] if name == "__main__" and folders else name
    return "python" if name in ("", "-", "-c") else name


def runs_a_tool() -> bool:
    """Tells a launcher, a compile worker and the like. A file of the user's may have any name."""
    path = program()
    if path.endswith(".py") and "-packages/" not in path:
        return "/stepscope/" in path and path.endswith("__main__.py")
    package = path.rpartition("-packages/")[2] if "-packages/" in path else path.rpartition("/")[2]
    return path in ("", "-", "-c") or package.replace("/", ".").split(".")[0] in _NOT_OF_THE_JOB


def runs_a_script() -> bool:
    """Tells a file of the user's from an installed program."""
    return program().endswith(".py") and "-packages/" not in program() and not runs_a_tool()


def _clean(text: str) -> str:
    return "".join(filter(str.isprintable, text)).strip()[:_LONGEST]
