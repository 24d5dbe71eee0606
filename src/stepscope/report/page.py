"""One HTML page that needs nothing else: no server, no network, no other file."""

import base64
import hashlib
from importlib.resources import files
from typing import Any

import msgspec

from stepscope.analysis.metrics import efficiency, flame, means
from stepscope.analysis.metrics.means import MeanOperator
from stepscope.analysis.model.digest import PHASES, Digest
from stepscope.analysis.report import Report
from stepscope.report.memory_view import snapshot_headline, snapshot_rows
from stepscope.report.model_view import efficiency_text
from stepscope.report.run_view import headline
from stepscope.report.summary import scope, verdict_without_findings, way_to_perfetto

# These bound the page's size for any number of ranks and steps.
_RANKS_IN_DETAIL = 4
_MOST_PROCESSES = 16
_MOST_CELLS = 20_000
_MOST_OPERATORS = 200
_LONGEST_NAME = 300
_SCRIPTS = ("dom.js", "charts.js", "run.js", "lanes.js", "sections.js")


def page(report: Report) -> bytes:
    assets = files("stepscope.report") / "assets"
    script = "\n".join((assets / name).read_text("utf-8") for name in _SCRIPTS)
    parts = {
        "STYLE": (assets / "page.css").read_text("utf-8"),
        "HASH": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        "SCRIPT": script,
        # Last, so that no name from a trace is taken for one of these marks.
        "DATA": msgspec.json.encode(_report_data(report)).decode().replace("<", "\\u003c"),
    }
    html = (assets / "page.html").read_text("utf-8")
    for mark, text in parts.items():
        html = html.replace(f"@{mark}@", text, 1)
    return html.encode()


def _report_data(report: Report) -> dict[str, Any]:
    digests = report.ranks
    most_steps = max(_MOST_CELLS // (len(digests) or 1), 1)
    suspects = [rank for finding in report.findings for rank in finding.ranks[:1]]
    suspects = [report.straggler.rank, *suspects] if report.straggler else suspects
    by_blame = sorted(digests, key=lambda digest: [*suspects, digest.rank].index(digest.rank))
    detailed = by_blame[:_RANKS_IN_DETAIL]
    views = [_view("Mean of all ranks", digests)] if len(digests) > 1 else []
    notes = [f"Only the first {most_steps} steps of each rank are drawn."]
    return {
        "title": report.path,
        "history": report.history,
        "about": report.about,
        "run": report.run,
        "run_headline": report.run and headline(report.run),
        "snapshots": [(snapshot_headline(s), snapshot_rows(s)) for s in report.snapshots],
        "traces": [(t.rank, t.path, way_to_perfetto(t)) for t in report.traces],
        "processes": report.processes[:_MOST_PROCESSES],
        "lanes": report.lanes,
        "collectives": report.collectives,
        "run_chart": report.run_chart,
        "scope": scope(report),
        "verdict": verdict_without_findings(report),
        "findings": report.findings,
        "notes": report.notes + notes * any(len(d.steps) > most_steps for d in digests),
        "problems": report.problems,
        "step_us": report.step_us,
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
            for digest in digests
        ],
        "views": views + [_view(f"Rank {digest.rank}", [digest]) for digest in detailed],
    }


def _view(label: str, digests: list[Digest]) -> dict[str, Any]:
    sampled = [digest.sampled.flame for digest in digests if digest.sampled]
    hungriest = max(digests, key=lambda d: d.memory[0].peak_bytes if d.memory else -1)
    return {
        "label": label,
        "rank": digests[0].rank if len(digests) == 1 else None,
        "flame": flame.mean([digest.flame for digest in digests]),
        "sampled_flame": flame.mean(sampled) if sampled else None,
        "operators": _rows(means.mean_operators(digests, lambda digest: digest.operators)),
        "kernels": _rows(means.mean_operators(digests, lambda digest: digest.kernels)),
        "modules": [
            (
                m.name[-_LONGEST_NAME:],
                m.forward_us_per_step,
                m.backward_us_per_step,
                m.calls_per_step,
                m.flops_per_second,
            )
            for m in efficiency.mean_modules(digests)
        ],
        "memory": hungriest.memory,
        "memory_rank": hungriest.rank,
    }


def _rows(operators: list[MeanOperator]) -> list[tuple[Any, ...]]:
    by_total = sorted(operators, key=lambda operator: -operator.total_us_per_step)
    shown = {
        id(operator) for ranking in (operators, by_total) for operator in ranking[:_MOST_OPERATORS]
    }
    return [
        (
            o.name[:_LONGEST_NAME],
            o.self_us_per_step,
            o.total_us_per_step,
            o.calls_per_step,
            o.shapes,
            o.source,
            o.flops_per_second,
        )
        for o in operators
        if id(o) in shown
    ]
