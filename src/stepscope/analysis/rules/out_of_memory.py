"""What held the memory when it ran out."""

from collections.abc import Iterator

from stepscope import classify
from stepscope.analysis.evidence import Evidence
from stepscope.analysis.ledger.table import Ledger
from stepscope.analysis.model.endings import Refusal
from stepscope.analysis.model.finding import Basis, Finding, Urgency
from stepscope.analysis.readers.snapshots import Snapshot
from stepscope.analysis.rules.rule import Rule
from stepscope.analysis.run.work import throughput
from stepscope.base.units import clock, counted, size
from stepscope.store.trouble import Held, MemoryUse, ModuleMemory

_ACTIVATIONS, _FRAGMENTS = "activations and other tensors", "fragments"
_SAVED = "saved activations"
# Of the memory in use.
_NOTABLE = 0.02
_REMEDIES = {
    "parameters": "Shard the model (FSDP, ZeRO 3), or keep it in a 16-bit type.",
    "gradients": "Shard the gradients (FSDP, ZeRO 2), or step the optimizer within backward.",
    "optimizer state": "Shard the optimizer's state (ZeRO 1), or use an optimizer with less of it.",
    _ACTIVATIONS: "Use smaller batches or activation checkpointing, and look for kept tensors.",
    _SAVED: "Use smaller batches or activation checkpointing, or torch.no_grad() where no "
    "backward pass follows.",
    _FRAGMENTS: "Set expandable_segments:True in the allocator's settings, or keep shapes steady.",
}


class OutOfMemory(Rule):
    kinds = ("out_of_memory",)
    needs = ("endings", "snapshots")

    def find(self, evidence: Evidence, ledger: Ledger) -> Iterator[Finding]:
        yield from map(about_a_refusal, evidence.endings.refusals[:1] if evidence.endings else ())
        for snapshot in evidence.snapshots:
            if snapshot.refused_bytes is not None:
                yield _about_a_snapshot(snapshot, snapshot.refused_bytes)

    def explain(self, finding: Finding, evidence: Evidence) -> Finding:
        """With the shapes of the largest variables, this tells a batch that was unusual."""
        usual = throughput(evidence.run.work, 1) if evidence.run else None
        if finding.kind != "out_of_memory" or usual is None:
            return finding
        tokens = usual.tokens_per_step
        each = f" of {tokens / usual.samples_per_step:,.0f} tokens" if tokens else ""
        return finding.with_more(
            f"An ordinary step had {counted(round(usual.samples_per_step), 'sample')}{each}."
        )


def _parts(used: MemoryUse) -> dict[str, int]:
    known = {
        "parameters": used.parameters,
        "gradients": used.gradients,
        "optimizer state": used.optimizer_state,
        _SAVED: used.activations,
    }
    rest = {
        _ACTIVATIONS: max(used.allocated - sum(known.values()), 0),
        _FRAGMENTS: max(used.reserved - used.allocated, 0),
    }
    return dict(sorted((known | rest).items(), key=lambda part: -part[1]))


def held_by(used: MemoryUse) -> str:
    rest = "other tensors" if used.activations else _ACTIVATIONS
    rest = "all else in the process" if used.device == "CPU" else rest
    parts = [
        f"{name.replace(_ACTIVATIONS, rest)} {size(n)}" for name, n in _parts(used).items() if n
    ]
    asked = f" It asked for {size(used.requested)} more." if used.requested else ""
    said = f"Of {size(used.reserved)} on {used.device}: {', '.join(parts)}.{asked}"
    least = _NOTABLE * used.allocated
    if held := [f"{_named(e)} {size(e.bytes)} ({e.what})" for e in used.largest if e.bytes > least]:
        said += f" The largest variables: {'; '.join(held[:3])}."
    if modules := [each for each in used.modules if sum(_of_a_module(each).values()) > least]:
        said += f" By module: {'; '.join(map(_module_in_words, modules[:3]))}."
    return said


def _named(held: Held) -> str:
    return held.name + f" in {held.function}" * bool(held.function)


def _of_a_module(module: ModuleMemory) -> dict[str, int]:
    sizes = module.parameters, module.gradients, module.optimizer_state, module.activations
    return dict(zip(("parameters", "gradients", "optimizer state", _SAVED), sizes, strict=True))


def _module_in_words(module: ModuleMemory) -> str:
    parts = (f"{name} {size(n)}" for name, n in _of_a_module(module).items() if n)
    return f"{module.name} has {', '.join(parts)}"


def remedy(used: MemoryUse) -> str:
    parts = _parts(used)
    if used.requested and parts[_FRAGMENTS] > max(used.requested, used.reserved / 10):
        return _REMEDIES[_FRAGMENTS]
    if used.requested and used.requested > used.reserved:
        return "One tensor is larger than all the rest. Check its shape, or make it in pieces."
    # A CPU's rest is mostly Python and its libraries, so a part that has a name goes before it.
    known = {name: n for name, n in parts.items() if name not in (_ACTIVATIONS, _FRAGMENTS)}
    most = max(known, key=known.__getitem__)
    if used.largest and (held := used.largest[0]).bytes > max(known[most], used.allocated / 10):
        return (
            f"Freeing {_named(held)} would give back the most, {size(held.bytes)}: keep less in "
            "it, delete it sooner, or work in pieces."
        )
    is_most = known[most] > parts[_ACTIVATIONS] / (4 if used.device == "CPU" else 1)
    module = max(used.modules, key=lambda each: _of_a_module(each)[most], default=None)
    if not is_most or module is None:
        return _REMEDIES[most if is_most else _ACTIVATIONS]
    return f"{_REMEDIES[most]} The module with the most {most} is {module.name}."


def about_a_refusal(refusal: Refusal) -> Finding:
    event, where = refusal.event, classify.where(refusal.event.frames)
    went_on = " The job went on." * refusal.was_survived
    return Finding(
        kind="out_of_memory",
        summary=f"Rank {refusal.rank} ran out of memory" + (f" in {where[0]}" if where else ""),
        evidence=f"The allocator refused {counted(event.count, 'request')}, the last saved at "
        f"{clock(event.time)}, after step {event.step}.{went_on} {held_by(event.memory)}"
        + (f" Its snapshot is {refusal.snapshot}." if refusal.snapshot else ""),
        remedy=remedy(event.memory),
        ranks=[refusal.rank],
        where=where,
        share_of=None,
        basis=Basis.MEMORY,
        urgency=Urgency.WAS_SURVIVED if refusal.was_survived else Urgency.HAS_STOPPED_THE_JOB,
    )


def _about_a_snapshot(snapshot: Snapshot, refused: int) -> Finding:
    largest = next((each for each in snapshot.peak_by_stack if each.where), None)
    most = f" At the peak, {largest.where[0]} held {size(largest.bytes)}." if largest else ""
    return Finding(
        kind="out_of_memory",
        summary=f"Device {snapshot.device} was refused {size(refused)}",
        evidence=f"{size(snapshot.unused_bytes)} of {size(snapshot.reserved_bytes)} are reserved "
        f"but unused, in blocks of at most {size(snapshot.largest_free_bytes)}.{most}",
        remedy=_REMEDIES[_FRAGMENTS if snapshot.unused_bytes > refused else _ACTIVATIONS],
        where=largest.where if largest else [],
        share_of=None,
        basis=Basis.MEMORY,
        urgency=Urgency.WAS_SURVIVED,
    )
