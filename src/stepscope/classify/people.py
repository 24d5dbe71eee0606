"""Whether a thread waits for a person."""

import re

from stepscope.classify.frames import Stack, method, package

_SHELLS = {"IPython", "_pyrepl", "code", "ipykernel"}
_RUN_A_CELL = {"do_execute", "run_cell", "run_code", "runcode", "safe_execfile"}
_DEBUGGERS = {"IPython", "bdb", "debugpy", "ipdb", "pdb", "pudb", "pydevd"}
_HALTS = {"do_wait_suspend", "interaction"}
_PROMPTS = re.compile(
    r"getpass:|click\.termui:(prompt|confirm|pause)|rich\.prompt:|ipykernel\..*_input_request$"
    r"|tkinter:.*mainloop$|matplotlib\..*start_main_loop$"
)
_CALLS_INPUT = re.compile(r"(?<![\w.])input\(")


def is_between_cells(stack: Stack) -> bool:
    """Also tells an interactive shell at its prompt."""
    shell = [frame for frame in stack if package(frame) in _SHELLS]
    # A module of the user's may be called `code` too.
    is_a_shell = any(package(f) != "code" or method(f) == "interact" for f in shell)
    return is_a_shell and _RUN_A_CELL.isdisjoint(map(method, shell))


def is_in_a_debugger(stack: Stack) -> bool:
    return any(package(frame) in _DEBUGGERS and method(frame) in _HALTS for frame in stack)


def prompts(stack: Stack, line: str) -> bool:
    """`line` is the innermost line's text, since `input` has no frame of its own."""
    names = (f"{frame.module}:{frame.function}" for frame in stack)
    return bool(_CALLS_INPUT.search(line)) or any(map(_PROMPTS.match, names))
