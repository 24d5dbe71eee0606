"""The monitor's threads, and its way with errors that may pass."""

import threading
from collections.abc import Callable

from stepscope.errors import describe
from stepscope.protocol.context import EventLog
from stepscope.util.guard import Backoff, guarded


def start_thread(work: Callable[[], None], on_failure: Callable[[str], None]) -> threading.Thread:
    def run() -> None:
        with guarded(on_failure):
            work()

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    return thread


def attempt(work: Callable[[], object], backoff: Backoff, event_log: EventLog) -> bool:
    """Does the work unless it is resting after an error, and returns whether it succeeded.

    Most errors pass: a folder comes back, or a disk gets room again.
    """
    if not backoff.due:
        return False
    try:
        work()
    except Exception as error:
        if not backoff.failures:
            event_log.warn(f"{describe(error).rstrip('.')}. The job goes on; trying again.")
        backoff.failed()
        return False
    backoff.succeeded()
    return True
