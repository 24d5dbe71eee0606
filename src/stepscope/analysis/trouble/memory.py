"""What held the memory when it ran out."""

from stepscope.analysis.findings.rule import Finding
from stepscope.analysis.trouble import places
from stepscope.base.units import clock, size
from stepscope.store.trouble import MemoryUse, OutOfMemory

_ACTIVATIONS, _FRAGMENTS = "activations and other tensors", "fragments"
_REMEDIES = {
    "parameters": "Shard the model (FSDP, ZeRO 3), or keep it in a 16-bit type.",
    "gradients": "Shard the gradients (FSDP, ZeRO 2), or step the optimizer within backward.",
    "optimizer state": "Shard the optimizer's state (ZeRO 1), or use an optimizer with less of it.",
    _ACTIVATIONS: "Use smaller batches or activation checkpointing, and look for kept tensors.",
    _FRAGMENTS: "Set expandable_segments:True in the allocator's settings, or keep shapes steady.",
}


def _parts(used: MemoryUse) -> dict[str, int]:
    known = {
        "parameters": used.parameters,
        "gradients": used.gradients,
        "optimizer state": used.optimizer_state,
    }
    rest = {
        _ACTIVATIONS: max(used.allocated - sum(known.values()), 0),
        _FRAGMENTS: max(used.reserved - used.allocated, 0),
    }
    return dict(sorted((known | rest).items(), key=lambda part: -part[1]))


def held_by(used: MemoryUse) -> str:
    rest = "all else in the process" if used.device == "CPU" else _ACTIVATIONS
    parts = [
        f"{name.replace(_ACTIVATIONS, rest)} {size(n)}" for name, n in _parts(used).items() if n
    ]
    asked = f" It asked for {size(used.requested)} more." if used.requested else ""
    return f"Of {size(used.reserved)} on {used.device}: {', '.join(parts)}.{asked}"


def remedy(used: MemoryUse) -> str:
    parts = _parts(used)
    if used.requested and parts[_FRAGMENTS] > max(used.requested, used.reserved / 10):
        return _REMEDIES[_FRAGMENTS]
    if used.requested and used.requested > used.reserved:
        return "One tensor is larger than all the rest. Check its shape, or make it in pieces."
    return _REMEDIES[next(iter(parts))]


def about_a_refusal(
    event: OutOfMemory, rank: int, snapshot: str | None, *, survived: bool
) -> Finding:
    where = places.where(event.frames)
    went_on = " The job went on." * survived
    return Finding(
        kind="out_of_memory",
        summary=f"Rank {rank} ran out of memory" + (f" in {where[0]}" if where else ""),
        evidence=f"The allocator refused {event.count} request(s), the last saved at "
        f"{clock(event.time)}, after step {event.step}.{went_on} {held_by(event.memory)}"
        + (f" Its snapshot is {snapshot}." if snapshot else ""),
        remedy=remedy(event.memory),
        share=1,
        share_of=None,
        ranks=[rank],
        where=where,
    )
