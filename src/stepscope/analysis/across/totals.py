"""Each kind of collective in a mean step on a mean rank: its bytes, waiting and transfer."""

import numpy as np

from stepscope.analysis.across.job_calls import JobCalls
from stepscope.analysis.across.matching import Matches
from stepscope.analysis.metrics.efficiency import MeanCollective
from stepscope.analysis.model.calls import Column, bus_factor
from stepscope.analysis.model.spans import Array


def waits_ns(calls: JobCalls, matches: Matches) -> Array:
    """Gives how long each call waited for the last member to come."""
    last_start = np.append(matches.last_start, [0])[matches.of_call]
    waited = np.clip(last_start - calls.start, 0, calls.end - calls.start)
    return np.where(matches.of_call >= 0, waited, 0)


def by_name(calls: JobCalls, matches: Matches) -> list[MeanCollective]:
    steps = sum(len(digest.steps) for digest in calls.digests)
    size, length, waits = (
        calls.column(Column.BYTES),
        calls.end - calls.start,
        waits_ns(calls, matches),
    )
    matched = matches.of_call >= 0
    in_steps = calls.column(Column.STEP) >= 0
    group_size = np.array([group.size for group in calls.groups] + [0])[calls.group]
    group_size = np.where(group_size > 0, group_size, np.append(matches.size, [0])[matches.of_call])
    found = []
    for number, name in enumerate(calls.names):
        every = (calls.name == number) & in_steps
        split, time_us = every & matched, float(length[every].sum()) / steps / 1000
        if not every.any():
            continue
        # gloo gives the size of one rank's part.
        is_a_part = name == "all_gather" and not calls.groups
        whole = size * (np.maximum(group_size, 1) if is_a_part else 1)
        waiting = float(waits[split].sum() / max(length[split].sum(), 1)) if split.any() else None
        timed = split & (size > 0)
        on_the_bus = sum(
            bus_factor(name, ranks) * float(whole[timed & (group_size == ranks)].sum())
            for ranks in np.unique(group_size[timed]).tolist()
        )
        moving_s = float((length - waits)[timed].sum()) / 1e9
        found.append(
            MeanCollective(
                name=name,
                calls_per_step=round(int(every.sum()) / steps, 3),
                bytes_per_step=round(float(whole[every].sum()) / steps),
                wait_us_per_step=None if waiting is None else round(waiting * time_us, 3),
                transfer_us_per_step=None if waiting is None else round((1 - waiting) * time_us, 3),
                time_us_per_step=round(time_us, 3),
                bus_bytes_per_second=round(on_the_bus / moving_s) if moving_s else None,
            )
        )
    return sorted(found, key=lambda collective: -collective.time_us_per_step)
