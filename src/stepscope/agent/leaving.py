"""The end of the job: save what was recorded, within a bounded wait."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from time import monotonic

from stepscope.agent.ledger import Ledger
from stepscope.agent.runner import Runner
from stepscope.agent.window import Window
from stepscope.backends.exit_path import skip_static_destructors

WAIT_SETTING = "STEPSCOPE_EXIT_WAIT"
_DEFAULT_WAIT_S = 60.0


@contextmanager
def deaf_to_sigterm() -> Iterator[None]:
    """When a rank dies, its launcher terminates the others, which are leaving already.

    A handler of the job's own stays in place.
    """
    on_main = threading.current_thread() is threading.main_thread()
    unhandled = on_main and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    if unhandled:
        signal.signal(signal.SIGTERM, lambda *_: None)
    try:
        yield
    finally:
        if unhandled:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


def finish_windows(runner: Runner, ledger: Ledger) -> None:
    runner.drop_pending("the job ended", loud=False)
    runner.cut("the job ended")
    limit = _wait_limit(ledger)
    deadline = monotonic() + limit
    with suppress(KeyboardInterrupt):  # A second Ctrl-C means now.
        for window in runner.unfinished:
            if not window.stopped:
                window.abandon("the job ended")
            while not window.done.wait(0.02) and monotonic() < deadline and _worth_waiting(window):
                pass
    for window in runner.unfinished:
        if not window.delivery.reported:
            why = (
                window.delivery.stalled()
                or f"the job ended and {limit:g} s ({WAIT_SETTING}) passed"
            )
            window.delivery.report_failure(f"the window is not finished: {why}")
        if window.stopped and not window.profiler_free.is_set():
            skip_static_destructors()


def _worth_waiting(window: Window) -> bool:
    return not window.delivery.reported and not window.delivery.stalled()


def _wait_limit(ledger: Ledger) -> float:
    setting = os.environ.get(WAIT_SETTING, "").strip()
    with suppress(ValueError):
        if not setting or float(setting) >= 0:
            return float(setting or _DEFAULT_WAIT_S)
    ledger.warn(f"{WAIT_SETTING} is {setting!r}, expected seconds; using {_DEFAULT_WAIT_S:g}")
    return _DEFAULT_WAIT_S
