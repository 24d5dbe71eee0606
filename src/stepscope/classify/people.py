"""Whether a thread waits for a person."""

import re

from stepscope.classify.frames import Origin, Stack, method, origin, package

_READS_COMMANDS = re.compile(
    r"ipykernel\.kernelapp:.*start$|(IPython\.terminal\.\w+|code):.*interact$"
    r"|_pyrepl\.simple_interact:"
)
_RUN_A_CELL = {"do_execute", "run_cell", "run_code", "runcode"}
_DEBUGGERS = {"IPython", "bdb", "debugpy", "ipdb", "pdb", "pudb", "pydevd"}
_HALTS = {"do_wait_suspend", "interaction"}
_PROMPTS = re.compile(
    r"getpass:|click\.termui:(prompt|confirm|pause)|rich\.prompt:|ipykernel\..*_input_request$"
    r"|tkinter:.*mainloop$|matplotlib\..*start_main_loop$"
)
_CALLS_INPUT = re.compile(r"(?<![\w.])input\(")


def is_between_cells(stack: Stack) -> bool:
    """Also tells an interactive shell at its prompt."""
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
