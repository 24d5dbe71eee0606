"""The program that a monitor starts. It judges one folder's jobs, and ends once all is told."""

import os
import time
from contextlib import suppress

from stepscope.base.environment import ALERT_URL
from stepscope.base.guard import guarded
from stepscope.base.stderr import printable
from stepscope.base.units import clock
from stepscope.client import jobs
from stepscope.client.alerts.receivers import Webhook
from stepscope.client.alerts.watcher import Watcher
from stepscope.store.control import ControlFolder
from stepscope.store.files import append

_EVERY_S, _LONGEST_S = 1.0, 330.0


def main(folder: str) -> None:
    control = ControlFolder(folder)

    def log(text: str) -> None:
        with suppress(OSError):
            append(
                control.path / "log/alerts.log",
                f"{clock(time.time())} {printable(text)}\n".encode(),
            )

    watcher = Watcher([Webhook(os.environ[ALERT_URL])], log)
    began, at_trends = time.monotonic(), True
    with guarded(log):
        while time.monotonic() - began < _LONGEST_S:
            asking = [job for job in jobs.in_folder(control)[0] if job.lead.kin.wants_alerts]
            unconfirmed = [job for job in asking if watcher.look(job, at_trends=at_trends)]
            if not unconfirmed:
                break
            at_trends = False
            time.sleep(_EVERY_S)
    watcher.wait()
