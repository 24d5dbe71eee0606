"""From the evidence to the findings, in their order.

The ledger is built, the rules split its rows or find defects, advisers put words to the costs, and
the result is sorted. No step here changes a finding's time, since that is its row's.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from stepscope.analysis import advisers, thresholds
from stepscope.analysis.build_ledger import build
from stepscope.analysis.evidence import Evidence
from stepscope.analysis.ledger.accounts import NO_CORE, SMALL_THINGS
from stepscope.analysis.ledger.table import EXCESS, RUN, WINDOW, Ledger, Row
from stepscope.analysis.ledger.wall import STALLED, START_UP
from stepscope.analysis.model.finding import ITS_TIME, Basis, Finding, Urgency
from stepscope.analysis.rules import registry
from stepscope.util.wording import duration_us

_MOST_SLOWDOWNS = 5
_HOLD_OTHERS_UP = ("straggler", "pipeline_stage")


@dataclass
class Verdict:
    ledger: Ledger
    findings: list[Finding]
    # What would be a finding if the device idled meanwhile.
    suspects: list[Finding]
    notes: list[str]


def judge(evidence: Evidence) -> Verdict:
    ledger = build(evidence)
    found = registry.apply(evidence, ledger)
    of_ranks = (f for f in found if f.kind in _HOLD_OTHERS_UP and f.basis is not Basis.ROLES)
    if slow := {rank for finding in of_ranks for rank in finding.ranks}:
        ledger = build(evidence, slow)
    for finding in _general_first([each for each in found if each.part_of]):
        _split(ledger, finding)
    found = [each for each in found if not each.part_of] + list(_of_the_rows(ledger, evidence))
    notes = [f"{each.summary}. {each.evidence}" for each in found if each.is_a_note]
    found = sorted((f for f in found if not f.is_a_note), key=lambda f: _order(f, ledger))
    found = _one_for_each_row(_without_what_follows(found))
    if len(slowdowns := [each for each in found if each.kind == "slowdown"]) > _MOST_SLOWDOWNS:
        notes.append(f"Of {len(slowdowns)} slowdowns, the {_MOST_SLOWDOWNS} largest are findings.")
        found = [each for each in found if each not in slowdowns[_MOST_SLOWDOWNS:]]
    findings, seen = registry.explain([f for f in found if not f.is_unconfirmed], evidence)
    hangs = any(finding.kind == "hang" for finding in findings)
    suspects = [replace(f, saving_us=None) for f in found if f.is_unconfirmed and not hangs]
    return Verdict(ledger, findings, suspects, [*seen, *notes, *_between_steps(ledger, found)])


def _between_steps(ledger: Ledger, found: list[Finding]) -> Iterator[str]:
    # A capture shows only its step's table, which leaves out what comes now and then.
    told = {finding.row for finding in found}
    told.update(row.key for row in ledger.rows if row.share_of == RUN)
    for row in ledger.rows:
        is_apart = row.account is not None and row.account.is_a_cost and not row.account.in_steps
        if row.share_of == WINDOW and is_apart and row.key not in told:
            share = ledger.shares(row)[0]
            if share >= thresholds.COST:
                yield (
                    f"Between the steps, {row.name} took {share:.0%} of the sampled time. "
                    "The step time leaves that out."
                )


def _general_first(splits: list[Finding]) -> Iterator[Finding]:
    # Small packets are a part of exposed communication, so that row must be there first.
    while splits:
        kinds = {each.kind for each in splits}
        first = next((f for f in splits if not (kinds - {f.kind}) & set(f.part_of)), splits[0])
        splits.remove(first)
        yield first


def _split(ledger: Ledger, finding: Finding) -> None:
    asked_us = finding.share * ledger.step_us if finding.saving_us is None else finding.saving_us
    asked_us *= ledger.trace_scale if finding.basis is Basis.TRACE else 1
    us, error = ledger.take(asked_us, finding.part_of), thresholds.ESTIMATE_ERROR
    name = finding.kind.replace("_", " ") + "".join(f" in {place}" for place in finding.where[:1])
    row = Row(
        finding.kind, name, us, (1 - error) * us, (1 + error) * us, ledger.each, finding.ranks
    )
    row.split, row.is_unconfirmed = replace(finding, saving_us=asked_us), finding.is_unconfirmed
    row.low_us = 0 if row.is_unconfirmed else row.low_us
    ledger.rows.append(row)


def _of_the_rows(ledger: Ledger, evidence: Evidence) -> Iterator[Finding]:
    for row in ledger.rows:
        if row.split is not None:
            finding: Finding | None = _what_is_left(row, row.split, ledger)
        else:
            finding = advisers.advise(row, ledger, evidence) if _is_a_cost(row, ledger) else None
        if finding is None:
            continue
        (share, low, high), (_, steps) = ledger.shares(row), ledger.totals[row.share_of]
        has_a_saving = ledger.basis is not Basis.CLOCK_SAMPLES and row.count != 1
        yield replace(
            finding,
            evidence=finding.evidence.replace(ITS_TIME, duration_us(row.us)),
            share=share,
            share_low=low,
            share_high=high,
            share_of=row.share_of,
            saving_us=round(row.us / max(steps, 1), 1) if has_a_saving else None,
            row=finding.row or row.key,
            is_unconfirmed=row.is_unconfirmed,
        )


def _what_is_left(row: Row, finding: Finding, ledger: Ledger) -> Finding | None:
    # What a more specific row has taken its time from must still be large enough by itself.
    share = row.us / (ledger.step_us or 1)
    has_shrunk = row.us < 0.99 * (finding.saving_us or 0)
    if has_shrunk and share < thresholds.FROM_A_TRACE.get(row.kind, thresholds.COST):
        return None
    if share < thresholds.SMALLEST_ROW:
        said = f"{finding.summary}, but under {thresholds.SMALLEST_ROW:.0%} is to be gained there"
        return replace(finding, summary=said, evidence="", is_a_note=True)
    return finding


def _is_a_cost(row: Row, ledger: Ledger) -> bool:
    # The machine's part is left out of the whole, so that it hides none of the job's costs.
    whole_us, account = ledger.totals[row.share_of][0], row.account
    if account is None:
        return row.kind == NO_CORE and row.us >= thresholds.NO_CORE * whole_us > 0
    if row.share_of == ledger.each:
        whole_us -= ledger.us(NO_CORE)
        # What a slow rank has beyond its peers is told with that rank.
        is_told = any(each.split and EXCESS in each.split.part_of for each in ledger.rows)
        if is_told and 4 * ledger.excess_us(account) > 3 * ledger.on_the_host_us(account):
            return False
    elif account.in_steps:
        return False
    elif row.share_of == WINDOW and any(
        (e.share_of, e.name) == (RUN, row.name) for e in ledger.rows
    ):
        return False  # The run has seen it more often.
    elif row.share_of == RUN:
        whole_us -= sum(each.us for each in ledger.rows if each.kind in (START_UP, STALLED))
    floors = {"evaluation": thresholds.EVALUATION, SMALL_THINGS: thresholds.SMALL_THINGS}
    floor, shortest_us = floors.get(row.kind, thresholds.COST), thresholds.SHORTEST_COST_US
    if row.kind == "python_in_model":
        shortest_us = thresholds.SHORTEST_PYTHON_IN_A_MODEL_US
    low_us = row.us - (row.high_us - row.us) if row.is_unconfirmed else row.low_us
    is_large = row.us >= max(floor * whole_us, shortest_us)
    return account.is_a_cost and is_large and low_us >= thresholds.COST / 2 * whole_us


def _order(finding: Finding, ledger: Ledger) -> tuple[int, bool, float]:
    # What is wrong comes before what only costs, and then the largest first.
    whole_us, steps = ledger.totals.get(finding.share_of or "", (0, 1))
    us = (
        finding.share * whole_us / max(steps, 1) if finding.saving_us is None else finding.saving_us
    )
    return finding.urgency, finding.claim == "cost", -us if finding.share_of else 0


def _without_what_follows(found: list[Finding]) -> list[Finding]:
    # A job ends once. Its first cause stays, and the endings that came of it go.
    if (Basis.ANOTHER_ROLE, Urgency.HAS_STOPPED_THE_JOB) in {(f.basis, f.urgency) for f in found}:
        found = [each for each in found if each.basis is not Basis.ENDING]
    if any(each.kind == "out_of_memory" and each.basis is Basis.ENDING for each in found):
        found = [f for f in found if (f.kind, f.basis) != ("out_of_memory", Basis.MEMORY)]
    if (hang := next((each for each in found if each.kind == "hang"), None)) is None:
        return found
    if endings := [each for each in found if each.basis is Basis.ENDING and each.kind != "hang"]:
        last = endings[0].summary
        hang = replace(hang, evidence=f"{hang.evidence} In the end: {last[0].lower()}{last[1:]}.")
    rest = [each for each in found if each.basis not in (Basis.ENDING, Basis.CLOCK_SAMPLES)]
    return [hang, *(each for each in rest if each.kind != "hang")]


def _one_for_each_row(found: Sequence[Finding]) -> list[Finding]:
    # A slowdown tells the news of the row that grew, and takes what is known of that row.
    covering = {key: each for each in found[::-1] for key in each.covers}
    kept: dict[object, Finding] = {}
    for finding in found:
        if finding.row not in covering:
            kept.setdefault(
                (finding.row, *finding.where[:1]) if finding.row else id(finding), finding
            )
    for finding in (each for each in found if each.row in covering):
        for key in (key for key, each in kept.items() if finding.row in each.covers):
            kept[key] = _with_its_row(kept[key], finding)
    return list(kept.values())


def _with_its_row(slowdown: Finding, cost: Finding) -> Finding:
    if cost.claim != "cost":
        return slowdown.with_more(f"{cost.summary}.")
    if slowdown.where or not cost.where:
        more = "" if cost.remedy in slowdown.remedy else f" {cost.remedy}"
        return replace(slowdown, remedy=slowdown.remedy + more)
    summary = f"{slowdown.summary}, from {cost.where[0]}"
    return replace(
        slowdown, summary=summary, remedy=cost.remedy, where=cost.where, call_path=cost.call_path
    )
