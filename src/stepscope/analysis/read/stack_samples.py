"""Reads stack samples: those beside a trace of ours, and those that were taken by the clock."""

import json
import zlib
from collections.abc import Iterable
from dataclasses import replace
from itertools import count
from pathlib import Path

import msgspec

from stepscope.analysis.metrics.timed_profile import TimedProfile
from stepscope.analysis.model.profile import Profile, WindowProfile, share_in
from stepscope.analysis.read.sources import rank_from_name
from stepscope.errors import StepscopeError, describe
from stepscope.store import samples
from stepscope.store.files import encode_document
from stepscope.util.wording import counted, duration_us

_MOST_BYTES = 64 << 20


def packed(profile: Profile) -> bytes:
    """Compresses a profile for its digest.

    The lines are left out, since they mean nothing without the trace.
    """
    stored = replace(profile.stored, lines=None)
    return zlib.compress(encode_document(stored, compact=True), 1)


def unpacked(content: bytes, rank: int) -> WindowProfile:
    try:
        document = json.loads(zlib.decompressobj().decompress(content, _MOST_BYTES))
        stored = msgspec.convert(document, samples.Samples)
    except (zlib.error, ValueError, RecursionError, msgspec.ValidationError):
        stored = None
    if stored is None or not samples.is_whole(stored):
        raise StepscopeError("its stack samples are damaged")
    return WindowProfile(stored, rank)


def read_by_the_clock(paths: Iterable[Path], problems: list[str]) -> dict[int, TimedProfile]:
    profiles: dict[int, TimedProfile] = {}
    for path in filter(Path.exists, paths):
        try:
            if (stored := samples.read(path)).without_steps:
                # Workers that form no group all have rank 0, and are numbered as they come.
                rank = next(n for n in count(rank_from_name(path)) if n not in profiles)
                profiles[rank] = TimedProfile(stored, rank)
        except (OSError, StepscopeError) as error:
            problems.append(describe(error))
    return dict(sorted(profiles.items()))


def read_window(path: Path, notes: list[str]) -> WindowProfile | None:
    """Gives None if there are none to use. Adds to `notes` what the report should say of them."""
    if not path.exists():
        return None
    try:
        if (stored := samples.read(path)).without_steps:
            return None
        profile = WindowProfile(stored)
    except (OSError, StepscopeError) as error:
        notes.append(f"The stack samples are left out: {describe(error).rstrip('.')}.")
        return None
    notes += _unseen_threads(profile)
    if not profile.us:
        return None
    if length_ns := profile.lone_collection_ns:
        notes.append(
            f"One garbage collection paused training for {duration_us(length_ns / 1000)}. The "
            "findings leave it out: it did not recur, and a capture can set one off."
        )
    cpu = profile.plain_period.cpu
    if cpu.stolen and (stolen := cpu.stolen / (cpu.stolen + (cpu.cores_busy or 0))) > 0.2:
        notes.append(
            f"This virtual machine's host kept {stolen:.0%} of the cores' working time from it "
            "(steal time), which slows all that computes."
        )
    if share_in(profile.samples, samples.ThreadState.UNKNOWN) > 0.1:
        notes.append("This system does not tell whether a thread runs or is blocked.")
    return profile


def _unseen_threads(profile: Profile) -> list[str]:
    # torch records only the thread that starts it, and those that it hands work to itself.
    period = profile.stored.periods[0]
    seconds = (period.end_ns - period.start_ns) / 1e9
    busy = {name: used for name, used in period.threads_s.items() if used > seconds / 20}
    if not busy:
        return []
    names = ", ".join(sorted(busy, key=lambda name: -busy[name])[:3])
    return [
        f"Any operators on the job's other threads are missing from the trace. "
        f"{counted(len(busy), 'thread')} used {duration_us(1e6 * sum(busy.values()))} of "
        "CPU time in "
        f"{duration_us(1e6 * seconds)}: {names}."
    ]
