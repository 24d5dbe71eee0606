"""Checks the output folder before a window, so that none is recorded in vain."""

from pathlib import Path

from stepscope.base import threads
from stepscope.base.unpatched import Empty, SimpleQueue
from stepscope.config.model import Config
from stepscope.config.request import Request
from stepscope.errors import describe
from stepscope.runtime.context import Context
from stepscope.store.capture import check_writable

_ANSWER_WITHIN_S = 3.0
_MOST_UNANSWERED = 8
_unanswered: dict[Path, threads.Thread] = {}


def why_unwritable(context: Context, config: Config) -> str | None:
    """Asks on a thread of its own, which is all that a dead mount can hold on to."""
    for folder, thread in list(_unanswered.items()):
        if not thread.is_alive():
            del _unanswered[folder]
    prof_dir = context.prof_dir(config)
    silent = f"cannot write to {prof_dir}: it does not answer"
    if prof_dir in _unanswered or len(_unanswered) >= _MOST_UNANSWERED:
        return silent
    answers: SimpleQueue[str | None] = SimpleQueue()

    def ask() -> None:
        try:
            check_writable(prof_dir, config.disk_cap_mb, context.control.access)
            answers.put(None)
        except Exception as error:
            answers.put(
                f"cannot write to {prof_dir}: {getattr(error, 'strerror', None) or describe(error)}"
            )

    thread = threads.Thread("stepscope-output-check", ask)
    try:
        return answers.get(timeout=_ANSWER_WITHIN_S)
    except Empty:
        _unanswered[prof_dir] = thread
        return silent


def can_write(request: Request, context: Context) -> bool:
    """A request whose trace could not be saved is refused."""
    if request.start_step == 0:
        return True
    if why := why_unwritable(context, request.config):
        context.event_log.outcome(request.id, "refused", f"no window opens: {why}")
    return why is None
