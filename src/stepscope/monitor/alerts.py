"""Has a job judged whenever there may be something to tell. The monitor itself never judges."""

import os
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, field
from time import monotonic

from stepscope.base.environment import ALERT_URL, why_not_a_web_address
from stepscope.monitor.watched import Watched

# A young job, or one whose pace or memory has lately changed, is judged this often.
_OFTEN_S, _SELDOM_S, _LATELY_S = 8.0, 300.0, 180.0
_ANOTHER_PACE = 1.2
# After a look that was slow, it rests so as to take about this share of a core.
_MOST_CPU, _LONGEST_REST_S = 0.1, 12.0
_PROGRAM = """\
import os, sys
os.nice(10)
sys.path[:] = sys.argv[2:]
from stepscope.client.alerts.once import main
main(sys.argv[1])
"""


@dataclass
class _Folder:
    """The jobs of one control folder that have one address."""

    news: dict[Watched, object] = field(default_factory=dict)
    paces: dict[Watched, float] = field(default_factory=dict)
    has_news: bool = False
    has_had_trouble: bool = False
    rests_until: float = 0
    changed_at: float = float("-inf")
    judged_at: float = field(default_factory=monotonic)
    judging: "subprocess.Popen[bytes] | None" = None
    started: "list[subprocess.Popen[bytes]]" = field(default_factory=list)


class Alerts:
    def __init__(self) -> None:
        self._folders: dict[tuple[str, str], _Folder] = {}

    def add(self, process: Watched) -> None:
        if not (url := process.launch.alert_url):
            return
        if why := why_not_a_web_address(url):
            process.event_log.warn(f"{ALERT_URL} {why}, so no alert is sent")
        else:
            key = str(process.context.control.path), url
            self._folders.setdefault(key, _Folder()).news[process] = None

    def finish(self, within_s: float) -> None:
        """Waits that long for what is still being sent, and then gives it up."""
        deadline = monotonic() + within_s
        for judging in (each for folder in self._folders.values() for each in folder.started):
            with suppress(subprocess.TimeoutExpired):
                judging.wait(max(deadline - monotonic(), 0))
            judging.kill()
            judging.wait()

    def poll(self, *, last: bool = False) -> None:
        for (path, url), folder in list(self._folders.items()):
            for process in list(folder.news):
                _notice(folder, process)
            if folder.judging is not None and folder.judging.poll() is not None:
                took_s, folder.judging = monotonic() - folder.judged_at, None
                folder.rests_until = monotonic() + min(took_s / _MOST_CPU, _LONGEST_REST_S)
            # Trouble does not wait for a look at the trends, nor for a receiver that is down.
            is_free = folder.judging is None or last or monotonic() - folder.judged_at > 1
            is_due = folder.judging is None and not last and _is_due(folder)
            if (folder.has_news and is_free) or is_due:
                _judge(folder, path, url)


def _notice(folder: _Folder, process: Watched) -> None:
    has_left = process.gone_at is not None and process.is_finished
    if process.trouble != folder.news[process]:
        folder.news[process], folder.has_news = process.trouble, True
    pace = process.step_s
    before = folder.paces.setdefault(process, pace) if pace else 0
    has_changed = pace and before and max(pace / before, before / pace) > _ANOTHER_PACE
    if has_changed or process.memory_grows:
        folder.paces[process], folder.changed_at = pace, monotonic()
    folder.has_had_trouble |= process.trouble is not None
    if has_left:
        folder.has_news |= folder.has_had_trouble
        del folder.news[process]
        folder.paces.pop(process, None)


def _is_due(folder: _Folder) -> bool:
    """The trends of a job on many nodes are for the node of its first rank."""
    firsts = [each for each in list(folder.news) if each.step and not each.context.identity.rank]
    is_young = any(time.time() - each.since < _LATELY_S for each in firsts)
    is_lively = is_young or monotonic() - folder.changed_at < _LATELY_S
    due_at = max(folder.judged_at + (_OFTEN_S if is_lively else _SELDOM_S), folder.rests_until)
    return bool(firsts) and monotonic() > due_at


def _judge(folder: _Folder, path: str, url: str) -> None:
    """It outlives the monitor if it must. Any user could read the address in its arguments."""
    folder.has_news, folder.judged_at = False, monotonic()
    try:
        folder.judging = subprocess.Popen(
            [sys.executable, "-S", "-c", _PROGRAM, path, *sys.path],
            env=os.environ | {ALERT_URL: url},
            stdin=subprocess.DEVNULL,
            start_new_session=True,
        )
        folder.started = [each for each in [*folder.started, folder.judging] if each.poll() is None]
    except OSError as error:
        for process in list(folder.news)[:1]:
            process.event_log.warn(f"cannot look for something to alert about: {error}")
