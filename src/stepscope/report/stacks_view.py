"""`stepscope stacks` for the terminal."""

import time

from stepscope.base.stderr import printable
from stepscope.store.ranks import named_ranks, rank_text
from stepscope.store.stacks import StackGroup

_CAUSES = {"asked": "", "hang": ", written at {} for a hang", "frozen": ", holding the GIL at {}"}


def stacks_text(groups: list[StackGroup], silent_ranks: list[int], *, all_threads: bool) -> str:
    parts = [_group_text(group, all_threads) for group in groups]
    if silent_ranks:
        why = "gone, not yet stepping, or on a node with another control folder"
        parts.append(f"No stack from {named_ranks(silent_ranks)}: {why}.")
    return "\n\n".join(parts)


def _group_text(group: StackGroup, all_threads: bool) -> str:
    steps = f", in step {rank_text(group['steps'])}" if group["steps"] else ""
    when = _CAUSES[group["cause"]].format(time.strftime("%F %T", time.localtime(group["time"])))
    lines = [f"{named_ranks(group['ranks']).capitalize()}{steps}{when} (innermost call last):"]
    lines += [f"  {frame}" for frame in group["frames"]]
    for thread in group["other_threads"] if all_threads else ():
        lines += [f"  Rank {group['ranks'][0]}, {thread['name']}:"]
        lines += [f"    {frame}" for frame in thread["frames"]]
    return "\n".join(map(printable, lines))
