"""One HTML page that needs nothing else: no server, no network, no other file."""

import base64
import hashlib
import time
from html import escape
from pathlib import Path
from statistics import median
from typing import Any

from msgspec.structs import replace

from stepscope.analysis.metrics import flame, means
from stepscope.analysis.metrics.means import MeanOperator
from stepscope.analysis.model.digest import PHASES, Digest
from stepscope.analysis.model.finding import Basis, Finding
from stepscope.analysis.report import Report, at_fault
from stepscope.report import sections
from stepscope.report.source_lines import source_of
from stepscope.report.verdicts import accepted_line, efficiency_text, headline, throughput_text
from stepscope.store.files import encode_as_unicode

OF_MEMORY = ("memory_leak", "out_of_memory")
_OF_KERNELS = ("device_work", "slow_kernel", "ai_cpu", "format_conversion")
# How the frames begin that stand for a finding with no place of the user's.
_FRAMES = {
    "unfused_optimizer": ["Optimizer.step"],
    "data_loading": ["enumerate(DataLoader)"],
    "host_sync": ["aten::item", "aten::_local_scalar_dense", "cudaStreamSynchronize"],
}


def with_evidence(finding: Finding, report: Report) -> dict[str, Any]:
    """Adds to a finding where the page draws its evidence, and what to mark there."""
    changes = report.run.changes if report.run else []
    change = next((each for each in changes if each.step == finding.step), None)
    rows = report.ledger.rows if report.ledger else []
    alike = [r for r in rows if (r.share, r.share_of) == (finding.share, finding.share_of)]
    row = min(alike, key=lambda each: each.kind != finding.kind, default=None)
    return finding.to_dict() | {
        "shown_in": _section(finding, report) or ("ledger" if row else None),
        "rank": finding.shown_rank,
        "row": row and row.name,
        "frames": _FRAMES.get(finding.kind, []),
        "time": change and change.time,
        "source": source_of(next(iter(finding.where), None), report),
    }


def _section(finding: Finding, report: Report) -> str | None:
    # None leaves it to the finding's row in the ledger, which always has its figure.
    if finding.kind == "hang":
        return "waits" if report.waiting else None
    if finding.basis is Basis.VALUES:
        has_curves = report.history and any(rank.curves for rank in report.history.ranks)
        if has_curves and finding.kind == "not_finite":
            return "values"
        return "module-values" if report.module_values else None
    if finding.kind in OF_MEMORY:
        has_readings = report.history and any(len(rank.memory) > 1 for rank in report.history.ranks)
        return "memory" if has_readings or report.snapshots else None
    if finding.share_of is None:
        return "history" if report.history else None
    if finding.basis is Basis.ROLES:
        return "roles"
    if finding.basis in (Basis.RUN, Basis.RUN_SAMPLES, Basis.PAST):
        if report.run_chart and (finding.where or finding.step is not None):
            return "span"
        return "history" if report.history and finding.step is not None else None
    if finding.basis in (Basis.WINDOW_SAMPLES, Basis.CLOCK_SAMPLES):
        return "samples" if finding.where else None
    if finding.basis is Basis.TRACE and finding.kind in _OF_KERNELS and report.kernels:
        return "kernels"
    if report.lanes and (finding.basis is not Basis.TRACE or "communication" in finding.kind):
        return "lanes"
    if not report.ranks:
        return "history" if report.history else None
    return "flame" if finding.basis is Basis.TRACE else "samples" if report.processes else "heat"


# These bound the page's size for any number of ranks and steps.
_RANKS_IN_DETAIL = 8
_MOST_PROCESSES = 16
_MOST_CELLS = 20_000
_MOST_OPERATORS = 200
_MOST_HISTORIES, _IN_THEIR_OWN_ORDER = 32, 16
_SCRIPTS = ("dom", "tables", "charts", "flame", "lanes", "run", "trouble", "findings", "sections")


def page(report: Report) -> bytes:
    return filled(_report_data(report))


def in_a_frame(report: Report) -> str:
    """Renders the page in a frame for a notebook, whose own styles and scripts must not meet the
    page's.
    """
    return (
        '<iframe title="stepscope report" sandbox="allow-scripts" '
        f'style="width:100%;height:720px;border:0" srcdoc="{escape(page(report).decode())}">'
        "</iframe>"
    )


def filled(data: dict[str, Any]) -> bytes:
    def asset(name: str) -> str:
        return (Path(__file__).with_name("assets") / name).read_text("utf-8")

    library = f"/*\n{asset('uplot/LICENSE')}*/\n{asset('uplot/uPlot.iife.min.js')}"
    script = "\n".join([library, *(asset(f"{name}.js") for name in _SCRIPTS)])
    zone = time.localtime(data["run"].started if data.get("run") else None)
    data |= {"zone": {"name": zone.tm_zone, "offset_s": zone.tm_gmtoff}}
    parts = {
        "STYLE": asset("uplot/uPlot.min.css") + asset("page.css"),
        "HASH": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        "SCRIPT": script,
        # Last, so that no name from a trace is taken for one of these marks.
        "DATA": encode_as_unicode(data).decode().replace("<", "\\u003c"),
    }
    html = asset("page.html")
    for mark, text in parts.items():
        html = html.replace(f"@{mark}@", text, 1)
    return html.encode()


def _report_data(report: Report) -> dict[str, Any]:
    digests = report.ranks
    most_steps = max(_MOST_CELLS // (len(digests) or 1), 1)
    suspects = [
        *at_fault(report.findings),
        *(rank for f in report.findings if (rank := f.shown_rank) is not None),
    ]
    by_oddness = _odd_ones_first(digests, suspects)
    detailed = by_oddness[:_RANKS_IN_DETAIL]
    hungriest = max(digests, key=lambda d: d.memory[0].peak_bytes if d.memory else -1, default=None)
    memory_tables = [sections.snapshot(each, index) for index, each in enumerate(report.snapshots)]
    for index, peak in enumerate(hungriest.memory if hungriest else ()):
        memory_tables.append(sections.peak_memory(peak, hungriest.rank if hungriest else 0, index))
    first = next(iter(report.findings), None)
    history = report.history and replace(
        report.history,
        ranks=sorted(report.history.ranks, key=lambda r: r.rank not in suspects)[:_MOST_HISTORIES],
    )
    views = [_view("Mean of all ranks", digests)] if len(digests) > 1 else []
    notes = [f"Only the first {most_steps} steps of each rank are drawn."]
    return {
        "title": report.path,
        "heading": "stepscope report",
        "subtitle": f"{report.path}: {sections.scope(report)}",
        "history": history,
        "at_fault": at_fault(report.findings),
        "waiting": report.waiting,
        "roles": sections.roles(report.roles),
        "role_lanes": report.role_lanes,
        "memory_tables": memory_tables,
        "opens_with_memory": first.kind in OF_MEMORY if first else bool(memory_tables),
        "has_samples": bool(report.processes) or any(digest.sampled for digest in detailed),
        "about": report.about,
        "run": report.run,
        "run_headline": report.run
        and f"{headline(report.run)} {throughput_text(report.throughput)}".strip(),
        "tables": [
            sections.module_values(report.module_values),
            sections.collectives(report.collectives),
            sections.links(report.ranks),
        ],
        "traces": [(trace.rank, trace.path) for trace in report.traces],
        "timeline_commands": sections.ways_to_perfetto(report),
        "processes": [
            {"rank": each.rank, "places": sections.places(each), "flame": each.flame}
            for each in report.processes[:_MOST_PROCESSES]
        ],
        "lanes": report.lanes,
        "run_chart": report.run_chart,
        "answer": [
            said if isinstance(said, str) else with_evidence(said, report)
            for said in sections.answer(report)
        ],
        "notes": report.notes + (notes if any(len(d.steps) > most_steps for d in digests) else []),
        "problems": report.problems,
        "ledger": sections.ledger(report),
        "ledger_whole": sections.beyond_the_step(report),
        "accepted": list(map(accepted_line, report.accepted)),
        "clocks": _clocks(report),
        "sources": {
            f"{place.function} ({place.file})": source_of(place, report)
            for place in report.hot_places
        },
        "efficiency": efficiency_text(report.efficiency),
        "phases": PHASES,
        "ranks": [
            {
                "rank": digest.rank,
                "device": digest.device,
                "phases": [round(digest.mean_us(phase)) for phase in PHASES],
                "steps": [
                    [step.step, *(round(step.phases_us.get(phase, 0)) for phase in PHASES)]
                    for step in digest.steps[:most_steps]
                ],
            }
            for digest in (by_oddness if len(digests) > _IN_THEIR_OWN_ORDER else digests)
        ],
        "views": views + [_view(f"Rank {digest.rank}", [digest]) for digest in detailed],
    }


def _clocks(report: Report) -> dict[str, str]:
    """Says by section whose times it has."""
    of_the_traces = "device" if any(digest.device for digest in report.ranks) else "host"
    of_the_run = "device" if report.run and report.run.device else "host"
    clocks = dict.fromkeys(("samples", "flame", "operators", "roles", "ledger-whole"), "host")
    clocks |= dict.fromkeys(("device", "idle", "launches", "kernels", "links"), "device")
    clocks |= dict.fromkeys(("phases", "heat", "modules", "collectives"), of_the_traces)
    clocks |= {"history": of_the_run, "run": "host" if of_the_run == "host" else "both"}
    clocks |= {"lanes": "host" if of_the_traces == "host" else "lanes"}
    return clocks | dict.fromkeys(
        ("ledger", "findings"), report.ledger.clock if report.ledger else "host"
    )


def _odd_ones_first(digests: list[Digest], suspects: list[int]) -> list[Digest]:
    own_us = {id(d): d.mean_us(None) - d.mean_us("communication") for d in digests}
    usual_us = median(own_us.values() or [0])
    places = {r: n for n, r in enumerate(dict.fromkeys(suspects))}
    return sorted(
        digests, key=lambda d: (places.get(d.rank, len(places)), -abs(own_us[id(d)] - usual_us))
    )


def _view(label: str, digests: list[Digest]) -> dict[str, Any]:
    sampled = [digest.sampled.flame for digest in digests if digest.sampled]
    operators = means.mean_operators(digests, lambda digest: digest.operators)
    kernels = means.mean_operators(digests, lambda digest: digest.kernels)
    return {
        "label": label,
        "flame": flame.mean([digest.flame for digest in digests]),
        "sampled_flame": flame.mean(sampled) if sampled else None,
        "tables": [
            sections.modules("Modules, in a mean step", means.mean_modules(digests)),
            sections.operators(
                "operators", "Operators and ranges, in a mean step", _largest(operators)
            ),
            sections.operators("kernels", "Kernels, in a mean step", _largest(kernels)),
        ],
    }


def _largest(operators: list[MeanOperator]) -> list[MeanOperator]:
    """Keeps those with the most self time, and those with the most time in all."""
    by_total = sorted(operators, key=lambda operator: -operator.total_us_per_step)
    shown = set(map(id, operators[:_MOST_OPERATORS] + by_total[:_MOST_OPERATORS]))
    return [operator for operator in operators if id(operator) in shown]
