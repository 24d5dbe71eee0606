"""Keeps torch's own Kineto from the daemon, so that one request gives one trace.

torch looks at KINETO_USE_DAEMON while it is imported, and Kineto when it is first used. We hide the
variable at those moments only, since the job's children must still inherit it.
"""

import os

from stepscope.base.environment import OLD_USE_DAEMON

active = False


class Hidden:
    def __enter__(self) -> None:
        self._value = os.environ.pop(OLD_USE_DAEMON, None) if active else None

    def __exit__(self, *_: object) -> None:
        if self._value is not None:
            os.environ[OLD_USE_DAEMON] = self._value
