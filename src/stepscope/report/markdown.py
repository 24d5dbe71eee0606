"""A report as a brief in Markdown that needs nothing else, for an issue or a coding agent."""

import re
from collections.abc import Iterable, Iterator

from stepscope._version import __version__
from stepscope.analysis.model.finding import Finding
from stepscope.analysis.report import Report
from stepscope.report import sections
from stepscope.report.sections import SectionTable
from stepscope.report.source_lines import SourceExcerpt, source_of
from stepscope.report.summary import cell_text
from stepscope.report.verdicts import accepted_line, headline_of, throughput_text
from stepscope.util.stderr import printable

# What makes markup, what begins a list or a heading, and what a forge turns into a link.
_MARKUP = re.compile(
    r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])|^[-+=#]|(?<=^\d)[.)](?= )|:(?=//)|(?<=www)\."
)
# After this, a forge takes no name for a mention, and no number for an issue.
_JOINER = "\u2060"


def escaped(text: str) -> str:
    return (
        _MARKUP.sub(r"\\\g<0>", printable(text))
        .replace("@", f"@{_JOINER}")
        .replace("#", f"#{_JOINER}")
    )


def markdown(report: Report, top: int = 10) -> str:
    return "\n\n".join(filter(None, _parts(report, top))) + "\n"


def finding_markdown(finding: Finding, source: SourceExcerpt | None = None) -> str:
    ranks = ", ".join(map(str, finding.ranks[:16]))
    facts = {
        "Kind": f"{finding.kind}, a {finding.claim}",
        "Ranks": ranks + (", ..." if len(finding.ranks) > 16 else ""),
        "Evidence": finding.evidence,
        "Remedy": finding.remedy,
        "Where": "; ".join(map(str, finding.where)),
        "Called as": " > ".join(finding.call_path) if len(finding.call_path) > 1 else "",
    }
    listed = _listed(f"**{name}:** {escaped(text)}" for name, text in facts.items() if text)
    parts = [f"## {escaped(headline_of(finding))}", listed]
    if source is not None:
        lines = [
            f"{'>' if number == source.line else ' '} {number:4}  {printable(text.expandtabs())}"
            for number, text in enumerate(source.lines, source.first_line)
        ]
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", "\n".join(lines)))])
        parts += [f"{escaped(source.file)}:", "\n".join([f"{fence}python", *lines, fence])]
    return "\n\n".join(parts)


def _parts(report: Report, top: int) -> Iterator[str]:
    yield f"# stepscope report: {escaped(sections.scope(report))}"
    for said in sections.answer(report):
        if isinstance(said, str):
            yield escaped(said)
        else:
            yield finding_markdown(said, source_of(next(iter(said.where), None), report))
    if report.accepted:
        yield "## Accepted"
        yield _listed(escaped(accepted_line(each)) for each in report.accepted)
    for table in sections.main_tables(report):
        yield from _table(table, top)
    yield escaped(throughput_text(report.throughput))
    if notes := [*(f"Not read: {each}" for each in report.problems[:top]), *report.notes[:top]]:
        yield "## Notes"
        yield _listed(map(escaped, notes))
    known = report.environment.items()
    facts = ", ".join(f"{name} {value}" for name, value in known if re.fullmatch("[a-z_]+", name))
    yield "## About"
    yield escaped(f"From stepscope {__version__}, on {report.path}. {facts}".strip())


def _listed(items: Iterable[str]) -> str:
    return "\n".join(f"- {item}" for item in items)


def _table(table: SectionTable, top: int) -> Iterator[str]:
    formats = [how for _, how in table.columns]
    header = [escaped(title) for title, _ in table.columns]
    rule = ["---" if how == "text" else "---:" for how in formats]
    rows = [
        [escaped(cell_text(value, how)) for value, how in zip(row, formats, strict=True)]
        for row in table.rows[:top]
    ]
    yield f"## {escaped(table.title)}"
    yield escaped(table.lead)
    yield "\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *rows))
