"""Whether a thread waits for a person, or for something to do."""

import re
from itertools import pairwise

from stepscope.classify.frames import Origin, Stack, method, origin, package

_READS_COMMANDS = re.compile(
    r"ipykernel\.kernelapp:.*start$|(IPython\.terminal\.\w+|code):.*interact$"
    r"|_pyrepl\.simple_interact:"
)
_TAKES_TASKS = re.compile(
    r"multiprocessing\.pool:worker$|(concurrent|joblib|loky)\..*:_process_worker$"
)
_RUN_A_CELL = {"do_execute", "run_cell", "run_code", "runcode"}
_DEBUGGERS = {"IPython", "bdb", "debugpy", "ipdb", "pdb", "pudb", "pydevd"}
_HALTS = {"do_wait_suspend", "interaction"}
_PROMPTS = re.compile(
    r"getpass:|click\.termui:(prompt|confirm|pause)|rich\.prompt:|ipykernel\..*_input_request$"
    r"|tkinter:.*mainloop$|matplotlib\..*start_main_loop$"
)
_CALLS_INPUT = re.compile(r"(?<![\w.])input\(")


def is_idle(stack: Stack) -> bool:
    """Tells a notebook between cells, a shell at its prompt, and a pool's worker with no task."""
    if len(stack) > 1 and package(stack[-1]) == "multiprocessing":
        for caller, called in pairwise(stack):
            if _TAKES_TASKS.match(f"{caller.module}:{caller.function}"):
                return called.module.endswith(".queues") and method(called) == "get"
    for frame in reversed(stack):
        if _READS_COMMANDS.match(f"{frame.module}:{frame.function}"):
            return True
        if origin(frame) is Origin.USER or method(frame) in _RUN_A_CELL:
            break
    return False


def is_in_a_debugger(stack: Stack) -> bool:
    return any(package(frame) in _DEBUGGERS and method(frame) in _HALTS for frame in stack)


def prompts(stack: Stack, line: str) -> bool:
    """`line` is the innermost line's text, since `input` has no frame of its own."""
    names = (f"{frame.module}:{frame.function}" for frame in stack)
    return bool(_CALLS_INPUT.search(line)) or any(map(_PROMPTS.match, names))
