"""The parts of a report as plain data, which the terminal and the page both render."""

import os
import re
import shlex
from collections import defaultdict
from collections.abc import Sequence
from itertools import takewhile
from math import inf
from statistics import median
from typing import Any, Literal

from msgspec import Struct

from stepscope.analysis.caveats import about_the_cut, cut_hides_the_answer
from stepscope.analysis.files import TraceFile
from stepscope.analysis.ledger.table import COMPUTE, TableRow
from stepscope.analysis.metrics.means import MeanCollective, MeanModule, MeanOperator
from stepscope.analysis.metrics.role_times import RoleTime
from stepscope.analysis.model.digest import DEVICE_PHASE_NAMES, DeviceStep, Digest, Memory
from stepscope.analysis.model.finding import Finding
from stepscope.analysis.processes import SampledProcess
from stepscope.analysis.read.numerics import ModuleValues
from stepscope.analysis.read.torch_dumps import Snapshot
from stepscope.analysis.report import Report, at_fault
from stepscope.report.verdicts import headline, headline_of
from stepscope.util.wording import (
    counted,
    cut_in_the_middle,
    duration,
    duration_us,
    named_ranks,
    rank_text,
    shortened,
    size,
)

Format = Literal[
    "text", "duration", "percent", "size", "count", "flops", "bandwidth", "change", "value"
]
_BOUND, _SMALLEST_ROW = 0.85, 0.005
_LONGEST_NAME, _MOST_TIMELINES = 300, 16
_TO_SEE_THE_DEVICE = (
    "Whether the device works or starves cannot be told from here: a capture with the device's "
    "events tells, and so does a low utilisation in nvidia-smi or npu-smi."
)
_WITH_NO_DEVICE_EVENTS = (
    "This capture has no device events, so it cannot tell whether the device works or starves. A "
    "low utilisation in nvidia-smi or npu-smi tells."
)


class SectionTable(Struct):
    id: str
    title: str
    # Each has a title, and the way in which its values are written.
    columns: list[tuple[str, Format]]
    rows: list[tuple[Any, ...]]
    # A sentence that comes before the rows.
    lead: str = ""
    # The first column has paths, and each row is followed by its children.
    is_tree: bool = False


def answer(report: Report) -> list[Finding | str]:
    """Lists what a report says first.

    What has stopped the job comes first, then the run in one line, then what is slow.
    """
    trouble = list(takewhile(lambda finding: finding.share_of is None, report.findings))
    said: list[Finding | str] = [*trouble, *filter(None, [report.pause])]
    if report.about == "run":
        said.append(headline(report.run) if report.run else _without_steps(report))
    said += report.findings[len(trouble) :]
    if report.about == "values":
        said += [] if report.findings else [_about_sound_values(report)]
    elif report.suspects:
        said.append(_about_suspects(report))
    elif not report.findings and (report.ranks or report.processes):
        said.append(_without_findings(report))
    elif not report.findings and report.run and report.run.device:
        said.append(_about_the_watched_device(report.run.device))
    elif not report.findings and report.step_us and not report.pause and report.ledger:
        said.append(_no_known_fault(report))
    return said


def first_sentence(report: Report) -> str:
    """Returns the first finding, or else the verdict."""
    said = answer(report) or [f"A report on {report.path}."]
    return headline_of(report.findings[0]) if report.findings else str(said[-1])


def main_tables(report: Report) -> list[SectionTable]:
    """Gives the step's parts, or what stands for them where there are no steps."""
    if report.about == "values":
        found = [module_values(report.module_values)]
    elif (step := ledger(report)) is not None:
        found = [step]
    else:
        found = [places(each) for each in report.processes[:1] if not each.stack]
        found += [snapshot(each, index) for index, each in enumerate(report.snapshots[:1])]
    return [table for table in found if table.rows]


def _about_sound_values(report: Report) -> str:
    looks = report.inspections
    steps = counted(max(each.steps for each in looks), "step")
    if not any(each.backward_passes for each in looks):
        return f"Inconclusive. No backward pass was seen in {steps}, as when a graph is replayed."
    said = f"No fault stands out in the values of {steps}: the loss and the weights stayed finite"
    moved = [each.has_changed for each in looks[0].parameters if not each.is_frozen]
    return said + (f", and {sum(moved)} of {len(moved)} parameters changed." if moved else ".")


def _without_steps(report: Report) -> str:
    said, start = "The run has no steps on record.", report.start_up
    if start is None or not start.parts:
        return said
    most = f"{start.parts[0].seconds / start.seconds:.0%}"
    of_what = "of its time just now" if start.is_a_glimpse else "of that"
    return (
        f"{said} It is {duration(start.age_s)} old, with {most} {of_what}: {start.parts[0].name}."
    )


def _no_known_fault(report: Report) -> str:
    other = "other " if report.accepted else ""
    said = f"No {other}known fault stands out. A step takes {duration_us(report.step_us)}"
    for row in report.ledger.rows[:1] if report.ledger else ():
        part = "outside any known phase" if row.kind in ("other", "unknown") else f"in {row.name}"
        said += f", {row.share:.0%} of it {part}"
    return f"{said}."


def _about_suspects(report: Report) -> str:
    named = "; ".join(
        f"{each.share:.0%} of the host's time goes to {each.where[0]}"
        if each.where
        else each.summary[0].lower() + each.summary[1:]
        for each in report.suspects[:3]
    )
    how = _WITH_NO_DEVICE_EVENTS if report.ranks else _TO_SEE_THE_DEVICE
    return (
        f"{'Not known' if report.findings else 'Inconclusive'}. {named[0].upper()}{named[1:]}. "
        f"That costs nothing while the device works. {how}"
    )


def _about_the_watched_device(device: DeviceStep) -> str:
    busy, step = 1 - device.most_idle_us() / device.step_us, duration_us(device.step_us)
    if busy < _BOUND:
        phase = max(device.phases_us, key=device.most_idle_us)
        return (
            f"Inconclusive. The device surely works {busy:.0%} of a step of {step}. For "
            f"{duration_us(device.most_idle_us(phase))} of {DEVICE_PHASE_NAMES[phase]}, it either "
            "starves or runs kernels that the host waits for right there. A capture tells."
        )
    return (
        f"No known fault stands out. The step is bound by the device, which works at least "
        f"{busy:.0%} of its {step}. A capture names the costliest modules and kernels."
    )


def _without_findings(report: Report) -> str:
    if report.processes:
        return _without_findings_by_the_clock(report.processes)
    if cut := next(filter(cut_hides_the_answer, report.ranks), None):
        return f"Inconclusive. {about_the_cut(cut)}"
    if bound := _bound_by_the_device(report):
        return bound
    said = _no_known_fault(report)
    if all(digest.has_enough_samples for digest in report.ranks):
        return said
    missing = "too few" if any(digest.sampled for digest in report.ranks) else "no"
    return (
        f"{said} There are {missing} stack samples to rule out slow Python code; a default "
        f"`stepscope capture {shlex.quote(report.control or 'DIR')}` takes them."
    )


def _bound_by_the_device(report: Report) -> str | None:
    rows = [row for row in report.ledger.rows if row.share_of == "step"] if report.ledger else []
    share = sum(
        row.share for row in rows if row.kind in (*COMPUTE, "recomputation", "data_loading")
    )
    kernels = [kernel for kernel in report.kernels if kernel.kind != "communication"]
    if not kernels or share < _BOUND:
        return None
    # A module includes its children, so only those that have none are compared.
    parents = {module.name.rpartition("/")[0] for module in report.modules}
    leaves = [module for module in report.modules if module.name not in parents]
    costliest = max(
        leaves, key=lambda m: m.forward_us_per_step + m.backward_us_per_step, default=None
    )
    module = (
        ""
        if costliest is None
        else f"module is {cut_in_the_middle(costliest.name, 100)}, and the costliest "
    )
    return (
        f"No known fault stands out. The step is bound by the device, which works {share:.0%} of "
        f"the time. The costliest {module}kernel is {cut_in_the_middle(kernels[0].name, 80)}."
    )


def _without_findings_by_the_clock(processes: list[SampledProcess]) -> str:
    if not any(process.can_be_judged for process in processes):
        return "Inconclusive: too few samples found the job at work. Sample it for longer."
    if any(process.on_a_device for process in processes):
        return f"Inconclusive. No work of the host's stands out. {_TO_SEE_THE_DEVICE}"
    return "No known fault stands out in the samples."


def scope(report: Report) -> str:
    if processes := report.processes:
        return f"{processes[0].seconds:.3g} s of {named_ranks(each.rank for each in processes)}"
    if report.about == "values":
        first, ranks = report.inspections[0], named_ranks(e.rank for e in report.inspections)
        return f"the values of {counted(first.steps, 'step')} from {first.first_step}, on {ranks}"
    if not report.ranks:
        return f"run {report.run.name}" if report.run else "no steps"
    steps = {step.step for digest in report.ranks for step in digest.steps if step.step is not None}
    which = f"step{'s' if len(steps) > 1 else ''} {shortened(rank_text(steps), 60)}"
    return f"{which if steps else 'the trace'} on {named_ranks(d.rank for d in report.ranks)}"


def way_to_perfetto(trace: TraceFile) -> str:
    if trace.typical_step is None:
        return f"drag {trace.path} into ui.perfetto.dev"
    return shlex.join(["stepscope", "cut", trace.path, "--step", str(trace.typical_step), "--open"])


def ways_to_perfetto(report: Report) -> list[tuple[str, str]]:
    """Gives labels and commands. That for all ranks together is the first, if there is one."""
    suspects = [*at_fault(report.findings), *(rank for f in report.findings for rank in f.ranks)]
    suspects += [each.rank for each in report.lanes.ranks] if report.lanes else []
    order = {rank: place for place, rank in enumerate(dict.fromkeys(suspects))}
    traces = sorted(report.traces, key=lambda trace: order.get(trace.rank, len(order)))
    traces = traces[:_MOST_TIMELINES]
    ways = [(f"rank {trace.rank}", way_to_perfetto(trace)) for trace in traces]
    steps = {trace.typical_step for trace in traces}
    if len({trace.rank for trace in traces}) < 2 or len(steps) > 1 or None in steps:
        return ways
    folder, ranks = os.path.commonpath([t.path for t in traces]), [trace.rank for trace in traces]
    some = ["--ranks", rank_text(ranks)] if len(traces) < len(report.traces) else []
    command = ["stepscope", "cut", folder, "--step", str(*steps), *some, "--open"]
    return [(named_ranks(ranks), shlex.join(command)), *ways]


def ledger(report: Report) -> SectionTable | None:
    """Gives the rows of a mean step."""
    if (found := report.ledger) is None or not found.step_us:
        return None
    rows = [
        (row.name, row.us, row.share, _interval(row))
        for row in found.rows
        if row.share_of == "step" and (row.share >= _SMALLEST_ROW or row.kind == "unknown")
    ]
    whose = f" on {named_ranks(found.ranks)}" if len(found.ranks) < len(found.by_rank) else ""
    columns: list[tuple[str, Format]] = [
        ("row", "text"),
        ("time", "duration"),
        ("share", "percent"),
    ]
    title = f"Step time {duration_us(found.step_us)}{whose}"
    title += ", on the device" if found.clock == "device" else ""
    return SectionTable("ledger", title, [*columns, ("interval", "text")], list(rows))


def _interval(row: TableRow) -> str:
    is_wide = round(row.share_low, 2) < round(row.share_high, 2)
    return f"{row.share_low:.0%} to {row.share_high:.0%}" if is_wide else ""


def beyond_the_step(report: Report) -> SectionTable:
    """Gives the ledger's rows that are a share of something else than a step."""
    rows = [
        (row.name, row.us, row.share, f"the {row.share_of}", _interval(row))
        for row in (report.ledger.rows if report.ledger else ())
        if row.share_of != "step" and row.share >= _SMALLEST_ROW
    ]
    columns: list[tuple[str, Format]] = [("row", "text"), ("time", "duration")]
    columns += [("share", "percent"), ("of", "text"), ("interval", "text")]
    return SectionTable("ledger-whole", "Where all of the time goes", columns, list(rows))


def _module_path(path: str) -> str:
    # The items of a Sequential have no names but their numbers, so they take their parent's.
    parts = path.split("/")
    for index, part in enumerate(parts):
        if index and re.match(r"(\*|\d+) \(", part):
            parts[index] = f"{parts[index - 1].partition(' (')[0]}.{part}"
    return "/".join(parts)


def operators(name: str, title: str, found: Sequence[MeanOperator]) -> SectionTable:
    columns: list[tuple[str, Format]] = [("name", "text"), ("self", "duration")]
    columns += [("total", "duration"), ("calls", "count"), ("shapes", "text"), ("source", "text")]
    rows = [
        (
            cut_in_the_middle(each.name, _LONGEST_NAME),
            each.self_us_per_step,
            each.total_us_per_step,
            each.calls_per_step,
            each.shapes,
            each.source,
            each.flops_per_second,
            each.busiest_unit,
        )
        for each in found
    ]
    return SectionTable(name, title, [*columns, ("rate", "flops"), ("busiest unit", "text")], rows)


def modules(title: str, found: Sequence[MeanModule], *, indented: bool = False) -> SectionTable:
    columns: list[tuple[str, Format]] = [
        ("module", "text"),
        ("total", "duration"),
        ("self", "duration"),
    ]
    columns += [
        ("forward", "duration"),
        ("backward", "duration"),
        ("calls", "count"),
        ("rate", "flops"),
    ]
    totals = {each.name: each.forward_us_per_step + each.backward_us_per_step for each in found}
    own = dict(totals)
    for name, total in totals.items():
        if (parent := name.rpartition("/")[0]) in own:
            own[parent] -= total
    rows = [
        (
            "  " * path.count("/") + path.rpartition("/")[2] if indented else path,
            totals[each.name],
            max(own[each.name], 0),
            each.forward_us_per_step,
            each.backward_us_per_step,
            each.calls_per_step,
            each.flops_per_second,
        )
        for each in found
        for path in [_module_path(each.name)]
    ]
    return SectionTable("modules", title, columns, rows, is_tree=True)


def module_values(found: Sequence[ModuleValues]) -> SectionTable:
    """Builds the table of values by module.

    The module that is nearest to a limit of its type comes first.
    """
    titles = ("activation", "largest", "gradient", "largest gradient", "weight gradient", "update")
    columns: list[tuple[str, Format]] = [("module", "text"), ("type", "text")]
    columns += [(title, "value") for title in titles]
    rows = [
        (
            each.name,
            each.dtype or "",
            each.activation,
            each.largest_activation,
            each.gradient,
            each.largest_gradient,
            each.weight_gradient,
            each.update,
            each.margin,
            each.limit or "",
        )
        for each in sorted(found, key=lambda each: inf if each.margin is None else each.margin)
    ]
    lead = (
        "Sizes are root mean squares, and an update is given against its weight. The margin is "
        "the factor that is left to the nearest limit of a type."
    )
    columns += [("margin", "value"), ("until", "text")]
    return SectionTable(
        "module-values", "Values, by module", columns, list(rows), lead if rows else ""
    )


def collectives(found: Sequence[MeanCollective]) -> SectionTable:
    columns: list[tuple[str, Format]] = [("name", "text"), ("calls", "count"), ("size", "size")]
    columns += [(title, "duration") for title in ("time", "waiting", "transfer")]
    rows = [
        (
            each.name,
            each.calls_per_step,
            round(each.bytes_per_step) or None,
            each.time_us_per_step,
            each.wait_us_per_step,
            each.transfer_us_per_step,
            each.bus_bytes_per_second or None,
        )
        for each in found
    ]
    return SectionTable(
        "collectives", "Collectives, a step", [*columns, ("bus bandwidth", "bandwidth")], rows
    )


def links(digests: Sequence[Digest]) -> SectionTable:
    """Shows the slowest link of each group and transport, of those that have moved enough."""
    alike = defaultdict(list)
    for link in (link for digest in digests if digest.ascend for link in digest.ascend.links):
        if link.has_moved_enough:
            alike[link.group, link.transport].append(link)
    rows = [
        (
            f"{group} over {transport}".removeprefix(" over "),
            len(each),
            median(link.bytes_per_second for link in each),
            slowest.bytes_per_second,
            slowest.ends,
        )
        for (group, transport), each in alike.items()
        for slowest in [min(each, key=lambda link: link.bytes_per_second)]
    ]
    columns: list[tuple[str, Format]] = [("name", "text"), ("count", "count")]
    columns += [("median", "bandwidth"), ("slowest", "bandwidth"), ("which is between", "text")]
    return SectionTable("links", "Links", columns, list(rows))


def peak_memory(peak: Memory, rank: int, index: int = 0) -> SectionTable:
    title = f"Peak memory, on {peak.device} of rank {rank}: {size(peak.peak_bytes)}"
    rows = [(holder.name, holder.bytes) for holder in peak.holders]
    return SectionTable(
        f"memory-{index}", title, [("held by", "text"), ("size", "size")], list(rows)
    )


def snapshot(found: Snapshot, index: int) -> SectionTable:
    peak = "peaked at" if found.has_history else "has no history, and holds"
    rows = [
        (
            " < ".join(map(str, each.where)) or "(no stack on record)",
            each.bytes,
            each.bytes / (found.peak_bytes or 1),
        )
        for each in found.peak_by_stack
    ]
    return SectionTable(
        f"snapshot-{index}",
        "Memory at its peak",
        [("allocated by", "text"), ("size", "size"), ("share", "percent")],
        list(rows),
        f"Device {found.device} of {found.source} {peak} {size(found.peak_bytes)}. At the end, "
        f"{size(found.unused_bytes)} of {size(found.reserved_bytes)} are reserved but unused, in "
        f"blocks of at most {size(found.largest_free_bytes)}.",
    )


def roles(found: Sequence[RoleTime]) -> SectionTable:
    columns: list[tuple[str, Format]] = [("role", "text"), ("processes", "count")]
    columns += [(title, "duration") for title in ("each works", "each waits", "all devices idle")]
    rows = [
        (
            each.name,
            each.processes,
            1e6 * each.working_s,
            1e6 * each.waiting_s,
            each.device_idle_s and 1e6 * each.device_idle_s,
            "".join(map(str, each.where[:1])),
        )
        for each in found
    ]
    return SectionTable(
        "roles", "Roles, in the sampled steps", [*columns, ("works most in", "text")], list(rows)
    )


def places(process: SampledProcess) -> SectionTable:
    return SectionTable(
        "places",
        f"Rank {process.rank}, process {process.pid}: {process.count} samples in "
        f"{process.seconds:.3g} s",
        [("place", "text"), ("share", "percent"), ("doing", "text")],
        [(place.name, place.share, place.doing) for place in process.places],
    )
