"""Tells an error of the job's that has landed in our code from one of our own."""

import _signal  # type: ignore[import-not-found]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType

_HAS_STAR_ARGUMENTS = 4
# torch_npu raises a failed launch once, to whoever next uses its queue, and then drops all work.
_FAILED_LAUNCH = "The Inner error is reported as above"


def is_the_jobs(error: BaseException) -> bool:
    """Tells whether an error is the job's own.

    A signal handler's error, or an operator's, only happened to land here. The job needs it.
    """
    if any(type(text) is str and _FAILED_LAUNCH in text for text in error.args):
        return True
    handlers = [_signal.getsignal(number) for number in _signal.valid_signals()]
    codes = {getattr(getattr(handler, "func", handler), "__code__", None) for handler in handlers}
    entry = error.__traceback__
    while entry is not None:
        caller, entry = entry.tb_frame, entry.tb_next
        if entry is not None and (entry.tb_frame.f_code in codes or _got(entry.tb_frame, caller)):
            return True
    return False


def _got(frame: "FrameType", caller: "FrameType") -> bool:
    # A handler is given the frame that it interrupts, also one that is no longer installed.
    code, variables = frame.f_code, frame.f_locals
    arguments = [variables.get(name) for name in code.co_varnames[: code.co_argcount]]
    if code.co_flags & _HAS_STAR_ARGUMENTS:
        rest = variables.get(code.co_varnames[code.co_argcount + code.co_kwonlyargcount])
        arguments += rest if type(rest) is tuple else ()
    return any(argument is caller for argument in arguments)


class ignoring:
    """`contextlib.suppress` for code in the job, where an OSError may be the job's TimeoutError."""

    def __init__(self, *kinds: type[BaseException]) -> None:
        self._kinds = kinds

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        return isinstance(error, self._kinds) and not is_the_jobs(error)
