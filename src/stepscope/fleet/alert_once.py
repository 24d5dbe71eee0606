"""The program that a monitor starts. It judges the jobs that have its address, and tells of them.

It closes its standard output once all that it has found has had a first try.
"""

import fcntl
import hashlib
import os
import time
from collections.abc import Callable
from contextlib import suppress

from stepscope.errors import StepscopeError
from stepscope.fleet import jobs
from stepscope.fleet.incidents import TOO_OLD_S, IncidentWatcher
from stepscope.fleet.receivers import Webhook
from stepscope.store.control import ControlFolder
from stepscope.store.files import append, make_private
from stepscope.util.environment import ALERT_URL
from stepscope.util.guard import guarded
from stepscope.util.stderr import printable
from stepscope.util.wording import clock

_RETRIES_FOR_S = 900.0
# At first, a job that has failed may be waiting to exit.
_FIRST_ROUND_S, _EVERY_S, _AT_FIRST_EVERY_S = 4.5, 1.0, 0.1


class SenderLock:
    """Of the senders for one folder and one receiver that share a network, one sends for all."""

    def __init__(self, control: ControlFolder, receiver: str) -> None:
        alike = f"{control.path} {receiver} {os.readlink('/proc/self/ns/net')}"
        name, self._file = hashlib.sha256(os.fsencode(alike)).hexdigest()[:16], None
        with suppress(OSError, StepscopeError):
            folder = make_private(control.local_root / "senders", control.local_root)
            self._file = os.open(folder / name, os.O_RDWR | os.O_CREAT, 0o600)

    def take(self) -> bool:
        return self._lock(fcntl.LOCK_EX | fcntl.LOCK_NB)

    def give_back(self) -> None:
        self._lock(fcntl.LOCK_UN)

    def _lock(self, how: int) -> bool:
        try:
            if self._file is not None:
                fcntl.flock(self._file, how)
        except OSError as error:
            return not isinstance(error, BlockingIOError)
        return True


def main(argument: str) -> None:
    """Judges a control folder. The argument is `news:FOLDER` or `trends:FOLDER`."""
    topic, _, folder = argument.partition(":")
    control = ControlFolder(folder)

    def log(text: str) -> None:
        with suppress(OSError):
            (control.path / "log").mkdir(exist_ok=True)
            line = f"{clock(time.time())} {printable(text)}\n"
            append(control.path / "log/alerts.log", line.encode())

    with guarded(log):
        _serve(control, Webhook(os.environ[ALERT_URL]), log, at_trends=topic == "trends")


def _serve(
    control: ControlFolder, receiver: Webhook, log: Callable[[str], None], *, at_trends: bool
) -> None:
    watcher, turn = (
        IncidentWatcher([receiver], log, _RETRIES_FOR_S),
        SenderLock(control, receiver.id),
    )
    outbox, began = watcher.outboxes[receiver.id], time.monotonic()
    is_first_round, has_the_turn = True, False
    while True:
        found = jobs.in_folder(control, since=time.time() - TOO_OLD_S)[0]
        ours = [job for job in found if any(s.kin.alerts_to == receiver.id for s in job.members)]
        awaits = False
        for job in ours:
            with guarded(log):
                awaits |= watcher.look(job, at_trends=at_trends)
        has_work = awaits or outbox.is_busy or watcher.has_undelivered(control)
        had_the_turn, has_the_turn = has_the_turn, has_work and turn.take()
        if has_the_turn:
            watcher.deliver(control)
        is_early, at_trends = time.monotonic() - began < _FIRST_ROUND_S, False
        if is_first_round and outbox.has_tried_all and not (watcher.is_confirming and is_early):
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
            is_first_round = False
        if had_the_turn and not has_work:
            # Another may just have left its news to us, so we look once more without the turn.
            turn.give_back()
            time.sleep(_EVERY_S)
        elif has_the_turn or is_first_round:
            time.sleep(_AT_FIRST_EVERY_S if is_first_round and is_early else _EVERY_S)
        else:
            return
