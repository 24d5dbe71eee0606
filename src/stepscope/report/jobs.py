"""`stepscope jobs`: one row for each job."""

import shlex
from html import escape
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from stepscope.analysis.model.finding import Finding
from stepscope.report.text import table
from stepscope.util.wording import counted, duration, shortened

UNREADABLE = "unreadable"
_HEADER = ("job", "owner", "health", "step", "step time", "folder", "first finding")
_LONGEST_FINDING = 160


class Job(Struct):
    name: str
    path: str
    health: str
    run: str | None = None
    owner: str | None = None
    # The launcher's, such as `slurm-4711.0`.
    id: str | None = None
    command: str | None = None
    processes: int = 0
    step: int | None = None
    step_time_s: float | None = None
    needs_attention: bool = False
    # Where it is false, a null finding says nothing.
    is_analysed: bool = False
    finding: Finding | None = None
    problem: str | None = None
    # The config accepts what has stopped it.
    is_accepted: bool = False
    # For the page only: its report, as the terminal shows it.
    report: str | None = None

    def to_dict(self) -> dict[str, Any]:
        document: dict[str, Any] = msgspec.to_builtins(self)
        del document["report"]
        return document | {"finding": self.finding and self.finding.to_dict()}


def _cells(job: Job) -> tuple[str, ...]:
    said = job.finding.summary if job.finding else "none" if job.is_analysed else "not analysed"
    step = "-" if job.step is None else f"{job.step:,}"
    pace = duration(job.step_time_s)
    if job.finding and job.finding.left_s is not None:
        said = f"It runs out in about {duration(job.finding.left_s)}. {said}"
    return job.name, job.owner or "-", job.health, step, pace, job.path, job.problem or said


def _count(jobs: list[Job]) -> str:
    needy = sum(job.needs_attention for job in jobs)
    skipped = sum(not (job.is_analysed or job.problem) for job in jobs)
    said = f"{needy} of {counted(len(jobs), 'job')} {'needs' if needy == 1 else 'need'} attention."
    return said + (f" To save time, {skipped} had no analysis; --all adds it." if skipped else "")


def jobs_text(jobs: list[Job]) -> str:
    if not jobs:
        return "There is no job below those folders."
    rows = [(*cells[:-1], shortened(cells[-1], _LONGEST_FINDING)) for cells in map(_cells, jobs)]
    return f"{table(_HEADER, rows, left=(0, 1, 2, 5, 6))}\n{_count(jobs)}"


def _row(job: Job, anchor: str) -> str:
    # A click on it opens the row below, with no script.
    *cells, said = map(escape, _cells(job))
    if job.needs_attention:
        cells[2] += " <strong>(needs attention)</strong>"
    parts = [job.finding.evidence, job.finding.remedy] if job.finding else []
    more = "".join(f"<p>{escape(part)}</p>" for part in parts)
    command = shlex.join(
        ["stepscope", "report", job.path, *(["--run", job.run] if job.run else [])]
    )
    more += f"<p><code>{escape(command)}</code></p><pre>{escape(job.report or '')}</pre>"
    cells[0] = f'<a href="#{anchor}">{cells[0]}</a>'
    row = "".join(
        f'<td class="text" data-label="{name}">{cell}</td>'
        for name, cell in zip(_HEADER, (*cells, said), strict=True)
    )
    return (
        f'<tr class="{"problem" if job.needs_attention else ""}">{row}</tr>'
        f'<tr class="more" id="{anchor}"><td class="text" colspan="{len(_HEADER)}">{more}</td></tr>'
    )


def jobs_page(jobs: list[Job], written: str) -> bytes:
    style = Path(__file__).with_name("assets").joinpath("page.css").read_text("utf-8")
    head = "".join(f'<th scope="col" class="text">{name.capitalize()}</th>' for name in _HEADER)
    rows = "".join(_row(job, f"job-{number}") for number, job in enumerate(jobs))
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><title>stepscope jobs</title>'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        '<meta http-equiv="Content-Security-Policy" '
        "content=\"default-src 'none'; style-src 'unsafe-inline'\">"
        f"<style>{style}</style><main><h1>Jobs</h1><p>{_count(jobs)} As of {escape(written)}. "
        "Click a job for its finding and its report.</p>"
        f"<section class='jobs'><table><thead><tr>{head}</tr></thead>"
        f"<tbody>{rows}</tbody></table></section>"
        "</main></html>"
    ).encode(errors="replace")
