"""Has a job judged whenever there may be something to tell. The monitor itself never judges."""

import os
import select
import subprocess
import sys
from dataclasses import dataclass, field
from time import monotonic, time

from stepscope.monitor.process import STANDS_STILL, JobProcess, Watched
from stepscope.util.environment import ALERT_URL, why_not_a_web_address
from stepscope.util.programs import python_arguments

# A young job, or one whose pace or memory has lately changed, is judged this often.
_OFTEN_S, _SELDOM_S, _LATELY_S = 8.0, 300.0, 180.0
_ANOTHER_PACE = 1.2
# After a look that was slow, it rests so as to take about this share of a core.
_MOST_CPU, _LONGEST_REST_S = 0.1, 12.0
# A sender may have left the job to another job's, which may since have been killed.
_WHILE_IT_STANDS_STILL_S = 30.0
_NEWS_EVERY_S, _MOST_RESTARTS = 1.0, 10


@dataclass
class _Folder:
    """The processes of one control folder that have one address."""

    news: dict[Watched, object] = field(default_factory=dict)
    paces: dict[Watched, float] = field(default_factory=dict)
    bad_values: dict[Watched, object] = field(default_factory=dict)
    has_news: bool = False
    rests_until: float = 0
    changed_at: float = float("-inf")
    judged_at: float = field(default_factory=monotonic)
    senders: "list[subprocess.Popen[bytes]]" = field(default_factory=list)
    # Those that have yet to give all that they find a first try.
    judging: "list[subprocess.Popen[bytes]]" = field(default_factory=list)
    restarts: int = 0


class Alerts:
    def __init__(self) -> None:
        self._folders: dict[tuple[str, str], _Folder] = {}

    @property
    def are_sending(self) -> bool:
        return any(each.senders or each.has_news for each in list(self._folders.values()))

    def add(self, process: Watched) -> None:
        if not (url := process.launch.alert_url):
            return
        if why := why_not_a_web_address(url):
            process.event_log.warn(f"{ALERT_URL} {why}, so no alert is sent")
        else:
            self._folders.setdefault(_key(process), _Folder()).news[process] = None

    def holds_up(self, process: JobProcess) -> bool:
        """Tells whether a process must wait before it exits.

        One that has failed waits for its alert, since its container may end with it.
        """
        folder = self._folders.get(_key(process))
        has_failed = process.has_ended and process.trouble not in (None, STANDS_STILL)
        return bool(folder and has_failed and (folder.has_news or folder.judging))

    def give_up(self) -> None:
        for sender in (each for folder in self._folders.values() for each in folder.senders):
            sender.kill()
            sender.wait()

    def poll(self) -> None:
        for (path, url), folder in list(self._folders.items()):
            for process in list(folder.news):
                _notice(folder, process)
            _follow_the_senders(folder)
            # Trouble does not wait for a look at the trends, nor for a receiver that is down.
            is_free = not folder.judging or monotonic() - folder.judged_at > _NEWS_EVERY_S
            if (folder.has_news and is_free) or (not folder.judging and _is_due(folder)):
                _judge(folder, path, url)


def _key(process: Watched) -> tuple[str, str]:
    return str(process.context.control.path), process.launch.alert_url


def _notice(folder: _Folder, process: Watched) -> None:
    has_left = process.gone_at is not None and process.is_finished
    if process.trouble != folder.news[process]:
        folder.news[process], folder.has_news = process.trouble, True
    if process.bad_values != folder.bad_values.get(process, ()):
        folder.bad_values[process], folder.has_news = process.bad_values, True
    pace = process.step_s
    before = folder.paces.setdefault(process, pace) if pace else 0
    has_changed = pace and before and max(pace / before, before / pace) > _ANOTHER_PACE
    if has_changed or process.memory_grows:
        folder.paces[process], folder.changed_at = pace, monotonic()
    if has_left:
        del folder.news[process]
        folder.paces.pop(process, None)
        folder.bad_values.pop(process, None)
        # A good ending closes what is open.
        is_the_last = not any(each.step for each in list(folder.news))
        folder.has_news |= process.trouble is None and bool(process.step) and is_the_last


def _follow_the_senders(folder: _Folder) -> None:
    for sender in list(folder.judging):
        assert sender.stdout is not None
        (output := select.poll()).register(sender.stdout)
        if output.poll(0):
            sender.stdout.close()
            folder.judging.remove(sender)
            took_s = monotonic() - folder.judged_at
            folder.rests_until = monotonic() + min(took_s / _MOST_CPU, _LONGEST_REST_S)
    for sender in [each for each in folder.senders if each.poll() is not None]:
        folder.senders.remove(sender)
        if sender.returncode < 0 and folder.restarts < _MOST_RESTARTS:
            folder.has_news, folder.restarts = True, folder.restarts + 1


def _is_due(folder: _Folder) -> bool:
    # The trends of a job on many nodes are for the node of its first rank.
    firsts = [each for each in list(folder.news) if each.step and not each.context.identity.rank]
    is_young = any(time() - process.since < _LATELY_S for process in firsts)
    is_lively = is_young or monotonic() - folder.changed_at < _LATELY_S
    due_at = max(folder.judged_at + (_OFTEN_S if is_lively else _SELDOM_S), folder.rests_until)
    stands_still = not folder.senders and STANDS_STILL in list(folder.news.values())
    if stands_still and monotonic() > folder.judged_at + _WHILE_IT_STANDS_STILL_S:
        return True
    return bool(firsts) and monotonic() > due_at


def _judge(folder: _Folder, path: str, url: str) -> None:
    # It outlives the monitor if it must. Any user could read the address in its arguments.
    argument, nice = (f"news:{path}", 0) if folder.has_news else (f"trends:{path}", 10)
    arguments = python_arguments("stepscope.fleet.alert_once", argument, sys.path, nice=nice)
    folder.has_news, folder.judged_at = False, monotonic()
    try:
        sender = subprocess.Popen(
            [sys.executable, "-S", *arguments],
            env=os.environ | {ALERT_URL: url},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
    except OSError as error:
        for process in list(folder.news)[:1]:
            process.event_log.warn(f"cannot look for something to alert about: {error}")
    else:
        folder.senders.append(sender)
        folder.judging.append(sender)
