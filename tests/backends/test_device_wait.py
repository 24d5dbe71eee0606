"""The thread that waits for a device on the training thread's behalf."""

import threading
from types import SimpleNamespace

from stepscope.job.backends import device_access


def test_it_takes_the_jobs_device_before_it_waits():
    own, seen = threading.local(), []
    runtime = SimpleNamespace(
        current_device=lambda: 3,
        set_device=lambda index: setattr(own, "device", index),
        synchronize=lambda index: seen.append(getattr(own, "device", 0)),
    )
    device_access.prepare_device_wait()
    try:
        assert device_access.device_finishes(runtime, 60) and seen == [3]
    finally:
        device_access.release_device_wait()
