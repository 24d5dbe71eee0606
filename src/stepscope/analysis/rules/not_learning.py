"""Parameters that should be trained and do not change, and replicas that have drifted apart."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from enum import Enum
from math import prod

from stepscope import classify
from stepscope.analysis import thresholds
from stepscope.analysis.evidence import Evidence, Part
from stepscope.analysis.ledger.table import Ledger
from stepscope.analysis.model.finding import Finding
from stepscope.analysis.rules.rule import Rule, about_values
from stepscope.store.numerics import Inspection, ParameterSummary
from stepscope.util.wording import counted, named_ranks

_MOST_NAMED = 4


class Reason(Enum):
    """What is said of such parameters, and the remedy."""

    MADE_ANEW = (
        "are made anew in each step, and no optimizer has them",
        "Build that layer once, in __init__, before the optimizer is made.",
    )
    NO_OPTIMIZER = (
        "get gradients, and are in no optimizer",
        "Make the optimizer after the model is complete, from all its parameters. A module in a "
        "plain list or dict needs nn.ModuleList or nn.ModuleDict. If they are meant to stay as "
        "they are, requires_grad_(False) also saves their backward.",
    )
    IDLE_OPTIMIZER = (
        "get gradients, but their optimizer has never stepped",
        "Call that optimizer's step().",
    )
    CLEARED = (
        "lose their gradients between backward and the optimizer's step",
        "Call zero_grad() before backward, or after step().",
    )
    NO_RATE = ("have a learning rate of 0", "Look at their group's rate, and at the scheduler.")
    CUT_OFF = (
        "get no gradient, since their result leaves the graph",
        "Keep the way from them to the loss in differentiable torch operators. A reentrant "
        "checkpoint passes no gradient if none of its inputs needs one: set use_reentrant=False.",
    )
    NO_GRADIENT = ("get no gradient", "See whether the loss depends on them, outside no_grad.")
    ZERO_GRADIENT = (
        "get gradients that are exactly 0",
        "Look after them for an operator with no slope, such as round, sign or a dead ReLU, and "
        "for weights that begin at 0.",
    )
    ROUNDED_AWAY = (
        "get gradients, but the optimizer's steps leave them as they are",
        "An update that is too small for the type is rounded away: keep the weights in float32, or "
        "raise the rate. Also see whether something clears the gradients or resets the weights.",
    )


class NotLearning(Rule):
    kinds = ("not_learning",)
    needs: tuple[Part, ...] = ("inspections",)

    def find(self, evidence: Evidence, ledger: Ledger) -> Iterator[Finding]:
        by_rank = {e.rank: _stuck(e) for e in evidence.inspections if not e.faults}
        # A shard may stand still, as one of a sparse embedding does, while the others learn.
        moving = {p.name for e in evidence.inspections for p in e.parameters if p.has_changed}
        told = set()
        for inspection in evidence.inspections:
            for reason, stuck in by_rank.get(inspection.rank, {}).items():
                if reason is not Reason.NO_OPTIMIZER:
                    stuck = [each for each in stuck if each.name not in moving]
                if stuck and reason not in told:
                    told.add(reason)
                    ranks = [rank for rank, its in by_rank.items() if reason in its]
                    yield _about(reason, stuck, inspection, ranks)


def _stuck(inspection: Inspection) -> dict[Reason, list[ParameterSummary]]:
    found = defaultdict(list)
    for each in inspection.parameters:
        if not each.has_changed and not each.is_frozen and (reason := _reason(each)):
            found[reason].append(each)
    return found


def _reason(parameter: ParameterSummary) -> Reason | None:
    if parameter.made_at:
        return Reason.MADE_ANEW
    if parameter.gradient_rms is None:
        if parameter.optimizer is None or not parameter.updates:
            return None
        return Reason.CUT_OFF if parameter.cut_at else Reason.NO_GRADIENT
    if parameter.optimizer is None:
        return Reason.NO_OPTIMIZER
    if not parameter.updates:
        is_idle = parameter.optimizer_idle_for >= thresholds.IDLE_OPTIMIZER_STEPS
        return Reason.IDLE_OPTIMIZER if is_idle else None
    if not parameter.updates_with_a_gradient:
        return Reason.CLEARED
    if parameter.learning_rate == 0:
        return Reason.NO_RATE
    return Reason.ZERO_GRADIENT if parameter.gradient_rms == 0 else Reason.ROUNDED_AWAY


def _is_a_fault(reason: Reason, stuck: list[ParameterSummary], inspection: Inspection) -> bool:
    # Healthy models have unused heads, and biases that a normalisation cancels.
    if reason is Reason.NO_GRADIENT:
        return all(e.gradient_rms is None and not e.has_changed for e in inspection.parameters)
    if reason is Reason.ZERO_GRADIENT:
        return any(len(each.shape) > 1 for each in stuck)
    if reason is Reason.ROUNDED_AWAY:
        # In float32 that happens to single layers for a while, as in a warm-up.
        is_most = 2 * _elements(stuck) > _elements(inspection.parameters)
        return is_most or any(each.dtype.endswith("16") for each in stuck)
    return True


def _about(
    reason: Reason, stuck: list[ParameterSummary], inspection: Inspection, ranks: list[int]
) -> Finding:
    said, remedy = reason.value
    where = classify.where(stuck[0].made_at or stuck[0].cut_at)
    count, whole = (
        _elements(stuck),
        _elements([p for p in inspection.parameters if not p.is_frozen]),
    )
    evidence = (
        f"In {counted(inspection.steps, 'step')} from step {inspection.first_step}, no bit changed "
        f"in {counted(len(stuck), 'tensor')} with {count:,} of the {whole:,} trainable values. "
        f"They are {', '.join(sorted({each.dtype for each in stuck}))}"
    )
    if owners := sorted({each.owner for each in stuck if each.owner}):
        evidence += f", in {', '.join(owners[:_MOST_NAMED])}"
    if optimizers := sorted({each.optimizer for each in stuck if each.optimizer}):
        evidence += f", and belong to {' and '.join(optimizers)}"
    if rates := [float(each.learning_rate) for each in stuck if each.learning_rate]:
        evidence += f", at a rate of {max(rates):.3g}"
    return about_values(
        kind="not_learning",
        summary=f"The parameters of {_named(stuck, inspection)} never change: they {said}"
        + (f" in {where[0]}" if where and reason is Reason.CUT_OFF else ""),
        evidence=f"{evidence}." + (f" They are made in {where[0]}." if stuck[0].made_at else ""),
        remedy=remedy,
        ranks=ranks,
        where=where,
        is_a_note=not _is_a_fault(reason, stuck, inspection),
    )


def _elements(parameters: Sequence[ParameterSummary]) -> int:
    return sum(prod(each.shape) for each in parameters)


def _named(chosen: Sequence[ParameterSummary], inspection: Inspection) -> str:
    """Names the outermost modules that hold no others. A star stands for the numbers of layers."""
    names = {each.name for each in chosen}
    others = [each.name for each in inspection.parameters if not each.is_frozen]
    shared = {path for name in others if name not in names for path in _paths(name)}
    found = [next((p for p in _paths(each.name) if p not in shared), each.name) for each in chosen]
    alike = defaultdict(set)
    for path in found:
        alike[re.sub(r"\.\d+\b", ".*", path)].add(path)
    short = [its.pop() if len(its) == 1 else pattern for pattern, its in alike.items()]
    more = f" and {len(short) - _MOST_NAMED} more" if len(short) > _MOST_NAMED else ""
    return ", ".join(short[:_MOST_NAMED]) + more


def _paths(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[:depth]) for depth in range(1, len(parts) + 1)]


class ReplicasDiffer(Rule):
    kinds = ("replicas_differ",)
    needs: tuple[Part, ...] = ("inspections",)

    def find(self, evidence: Evidence, ledger: Ledger) -> Iterator[Finding]:
        # Only ranks that have stopped at the same step can be compared.
        copies = defaultdict[object, list[tuple[Inspection, ParameterSummary]]](list)
        for inspection in evidence.inspections:
            for each in inspection.parameters if not inspection.faults else ():
                end = inspection.first_step + inspection.steps
                copies[end, each.name, tuple(each.shape), tuple(each.replicas)].append(
                    (inspection, each)
                )
        differing = [its for its in copies.values() if len({p.digest for _, p in its}) > 1]
        if declared := [its for its in differing if its[0][1].replicas]:
            yield _about_replicas(declared, is_declared=True)
        # What lies beside a replicated model, in its optimizer, is seldom meant to be sharded.
        trained_together = {p.optimizer for its in copies.values() for _, p in its if p.replicas}
        beside = [its for its in differing if not its[0][1].replicas and not its[0][1].is_sharded]
        if beside:
            is_sure = any(its[0][1].optimizer in trained_together - {None} for its in beside)
            yield _about_replicas(beside, is_declared=False, is_a_note=not is_sure)


def _about_replicas(
    differing: list[list[tuple[Inspection, ParameterSummary]]],
    *,
    is_declared: bool,
    is_a_note: bool = False,
) -> Finding:
    (inspection, _), chosen = differing[0][0], [its[0][1] for its in differing]
    by_digest = defaultdict(list)
    for its_rank, parameter in differing[0]:
        by_digest[parameter.digest].append(its_rank.rank)
    groups = sorted(by_digest.values(), key=len)
    odd = groups if len(groups[-1]) == len(groups[0]) else groups[:-1]
    why = (
        "DDP or their mesh declares them replicas."
        if is_declared
        else "No DDP wrapper holds them, so that is right only if each rank has its own part."
    )
    return about_values(
        kind="replicas_differ",
        summary=f"The parameters of {_named(chosen, inspection)} differ between the ranks",
        evidence=f"After step {inspection.first_step + inspection.steps - 1}, the digests of "
        f"{counted(len(chosen), 'tensor')} are not the same. {chosen[0].name} has one value on "
        f"{' and another on '.join(map(named_ranks, groups[:_MOST_NAMED]))}. {why}",
        remedy="Call the wrapper, and not its .module. Step in the same way on every rank, outside "
        "no_sync, and change no weight on one rank alone."
        if is_declared
        else "Put them into the module that DDP wraps, before it is wrapped.",
        ranks=sorted(rank for group in odd for rank in group),
        is_a_note=is_a_note,
    )
