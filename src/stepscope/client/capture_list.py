"""The captures that a job has saved."""

import os
from collections.abc import Sequence
from glob import escape
from pathlib import Path

from stepscope.store import remote
from stepscope.store.status import Status


def captures_of(statuses: Sequence[Status]) -> list[str]:
    """The oldest first. A status keeps only its last outcomes, so their folders are searched."""
    named, places, uploaded = set(), set(), set()
    for status in statuses:
        for outcome in status.outcomes:
            if outcome.trace and remote.is_url(outcome.trace):
                uploaded.add(os.path.dirname(outcome.trace))
            elif outcome.trace and outcome.capture:
                trace = Path(outcome.trace)
                in_a_folder = trace.parent.name.startswith(outcome.capture)
                named.add(trace.parent if in_a_folder else trace)
                places |= {(trace.parent.parent, status.run)} if in_a_folder else set()
    beside = {path for place, run in places for path in place.glob(f"{escape(run)}-step*")}
    return sorted([*map(str, named | beside), *uploaded], key=os.path.basename)
