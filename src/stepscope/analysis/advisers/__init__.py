"""Advisers put words to a cost. They cannot make, resize or remove one.

Each gives advice only where recorded facts show the cause. If none does, the finding has the place
and the figure, and no guess.
"""

from collections.abc import Callable

from stepscope.analysis.advisers import beside_training, data, interruptions, user_code
from stepscope.analysis.advisers.cost import Advice, Cost
from stepscope.analysis.evidence import Evidence
from stepscope.analysis.ledger.table import RUN, WINDOW, Ledger, Row
from stepscope.analysis.model.finding import Basis, Finding, Urgency
from stepscope.util.wording import named_ranks

# The first that has advice gives it.
ADVISERS: list[Callable[[Cost], Advice | None]] = [
    interruptions.too_few_cores,
    data.worker_start_up,
    data.loader,
    interruptions.gil,
    interruptions.collector_or_compiler,
    beside_training.generation,
    beside_training.model_without_training,
    beside_training.stalls,
    user_code.another_thread,
    user_code.in_the_model,
    user_code.small_things,
    user_code.by_its_calls,
]
KINDS = (
    *("checkpoint", "cpu_contention", "cpu_throttling", "data_loading", "evaluation"),
    *("garbage_collection", "gil_contention", "hook", "logging", "long_steps", "python_in_model"),
    *("recompilation", "too_many_threads", "user_code", "waiting_for_thread", "worker_startup"),
)


def advise(row: Row, ledger: Ledger, evidence: Evidence) -> Finding:
    cost = Cost(row, ledger, evidence)
    advice = next(filter(None, (adviser(cost) for adviser in ADVISERS)), None)
    advice = user_code.with_its_trend(cost, advice or user_code.place_and_figure(cost))
    ranks, owner = row.ranks or ledger.leads, advice.owner
    said = (
        f"On rank {cost.profile.rank}, {advice.evidence}"
        if evidence.has_several_ranks
        else advice.evidence
    )
    is_a_one_off = row.count == 1 and ledger.shares(row)[0] < 0.5
    return Finding(
        kind=advice.kind,
        claim="cost",
        summary=advice.summary
        + (f" on {named_ranks(ranks)}" if evidence.has_several_ranks else ""),
        evidence=f"{said[0].upper()}{said[1:]}.",
        remedy=advice.remedy + (user_code.behind_the_device(cost) if owner is not None else ""),
        ranks=ranks,
        where=advice.where or (owner.where if owner else []),
        call_path=owner.call_path if owner else [],
        basis={RUN: Basis.RUN, WINDOW: Basis.WINDOW_SAMPLES}.get(row.share_of, ledger.basis),
        urgency=Urgency.COMES_SECOND
        if row.account is None or is_a_one_off
        else Urgency.SLOWS_THE_JOB,
        row=row.key,
    )
