"""Processes that were sampled by the clock, for the terminal."""

from collections import defaultdict
from collections.abc import Iterator

from stepscope.analysis.no_steps.verdict import SampledProcess
from stepscope.base.stderr import printable
from stepscope.report.text import left_out, table
from stepscope.store.ranks import named_ranks

_MOST_RANKS = 8
_WORTH_A_LOOK = 0.25


def processes_text(processes: list[SampledProcess], top: int) -> Iterator[str]:
    """Ranks that stand in one place are shown together, the rarest place first."""
    by_stack = defaultdict(list)
    for process in processes:
        by_stack[tuple(process.stack)].append(process.rank)
    if () in by_stack:
        yield from (_places_text(process, top) for process in processes[:_MOST_RANKS])
        yield from left_out(len(processes), _MOST_RANKS, "more ranks")
        return
    for stack, ranks in sorted(by_stack.items(), key=lambda group: len(group[1])):
        title = f"{named_ranks(ranks).capitalize()} (innermost call last):"
        yield "\n  ".join(map(printable, [title, *stack]))


def _places_text(process: SampledProcess, top: int) -> str:
    rows = [(place.name, f"{place.share:.0%}", place.doing) for place in process.places[:top]]
    title = (
        f"Rank {process.rank}, process {process.pid}: {process.count} samples in "
        f"{process.seconds:.3g} s"
    )
    return table((title, "share", "doing"), rows, left=(0, 2)) if rows else ""


def no_fault_text(processes: list[SampledProcess]) -> str:
    if not any(process.can_be_judged for process in processes):
        return "Inconclusive: too few samples found the job at work. Sample it for longer."
    unclear = [
        p for each in processes for p in each.places if p.unclear and p.share > _WORTH_A_LOOK
    ]
    if not unclear:
        return "No known fault stands out in the samples."
    return (
        f"Inconclusive. {unclear[0].share:.0%} of the working time goes to {unclear[0].name}, in "
        "native code. Samples cannot tell if that is training or something beside it."
    )
