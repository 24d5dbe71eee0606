"""What is slow, how we know, and what to do. Each rule is a pure function of a digest."""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean

from msgspec import Struct

from stepscope.analysis.digest import Digest, Symptom
from stepscope.analysis.stragglers import Straggler
from stepscope.store.ranks import named_ranks
from stepscope.units import duration_us, shortened

_TINY_KERNEL_US = 25
_MANY_UPDATES = 50


class Finding(Struct):
    kind: str
    summary: str
    evidence: str
    remedy: str
    # Of the step, on the ranks that have it.
    share: float
    ranks: list[int]


@dataclass(frozen=True)
class _Rule:
    smallest_share: float
    summary: str
    evidence: str
    remedy: str
    applies: Callable[[Digest, Symptom], bool] = lambda digest, symptom: True


def _median_kernel_us(digest: Digest) -> float:
    return (digest.device and digest.device.median_kernel_us) or 0


_RULES = {
    "data_loading": _Rule(
        0.10,
        "Training waits for data",
        "{lost} a step goes to fetching {count} batch(es), with nothing else to do",
        "Raise the DataLoader's num_workers and prefetch_factor, set persistent_workers and "
        "pin_memory, and move decoding out of the loop or the data to faster storage.",
    ),
    "host_sync": _Rule(
        0.05,
        "Host-device syncs drain the device",
        "{count} sync(s) a step leave it idle for {lost}; most come from {culprits}",
        "Keep values on the device: avoid .item(), .cpu(), boolean masks and printing in the loop, "
        "and copy from pinned memory with non_blocking=True.",
    ),
    "launch_bound": _Rule(
        0.20,
        "The host cannot launch tiny kernels fast enough",
        "the device waits {lost} a step for launches, and the median kernel takes {kernel}",
        "Use a larger batch, torch.compile or graph capture, so that each launch does more work.",
        lambda digest, _: 0 < _median_kernel_us(digest) < _TINY_KERNEL_US,
    ),
    "exposed_communication": _Rule(
        0.15,
        "Communication is not hidden behind compute",
        "{lost} a step goes to {culprits} with no compute beside it",
        "Overlap it (bucket size, prefetching, async collectives), send less (bf16 gradients, "
        "accumulation under no_sync), or check the network.",
        # With no operators or kernels we cannot see the compute beside it.
        lambda digest, _: digest.has_operators or digest.device is not None,
    ),
    "garbage_collection": _Rule(
        0.05,
        "Python's garbage collector pauses training",
        "{count} collection(s) a step take {lost}",
        "Call gc.freeze() after set-up, or gc.disable() and collect at the same step on all ranks.",
    ),
    "recompilation": _Rule(
        0.02,
        "torch.compile compiles during training",
        "{count} compilation(s) a step take {lost}",
        "Run with TORCH_LOGS=recompiles to see which guard fails. Mark changing sizes as dynamic, "
        "and pass changing numbers as tensors. If these were the first steps, capture later ones.",
    ),
    "unfused_optimizer": _Rule(
        0.10,
        "The optimizer updates one tensor at a time",
        "{culprits} calls {count} operators a step, in {lost}",
        "Pass fused=True (or foreach=True on an accelerator); on Ascend use torch_npu.optim's "
        "fused optimizers.",
        lambda digest, symptom: symptom.count >= _MANY_UPDATES * len(digest.steps),
    ),
    "ai_cpu": _Rule(
        0.01,
        "Operators fall back to the AI CPU",
        "{count} kernel(s) a step take {lost} there: {culprits}",
        "Give them data types that the AI Core supports (int32 for int64, float32 for float64), "
        "or use an equivalent operator.",
    ),
    "format_conversion": _Rule(
        0.01,
        "Tensors are converted between layouts",
        "{count} TransData kernel(s) a step take {lost}",
        "Set torch_npu.npu.config.allow_internal_format = False, or keep tensors in one layout "
        "and avoid views between convolutions and matrix products.",
    ),
}
# Worth fixing once the device is fed, though the step may not show it yet.
_SHARE_OF_COMPUTE = {"ai_cpu": 0.02, "format_conversion": 0.02}
_STRAGGLER_REMEDIES = {
    "data_loading": "Look at that rank's storage, its DataLoader workers and its shard.",
    "garbage_collection": _RULES["garbage_collection"].remedy,
    "other": "Look for work that only that rank does, such as logging or saving, and at its host.",
}


def find(digests: list[Digest], straggler: Straggler | None) -> list[Finding]:
    """The largest first."""
    found = [] if straggler is None else [about_straggler(straggler)]
    for kind, rule in _RULES.items():
        # Waiting for a straggler looks like communication, but no network would cure it.
        excused_us = straggler.delay_us if straggler and kind == "exposed_communication" else 0
        shares = [(_share(digest, kind, excused_us), digest) for digest in digests]
        if sufferers := [(share, digest) for share, digest in shares if share]:
            found.append(_finding(kind, rule, sufferers, name_ranks=len(digests) > 1))
    return sorted(found, key=lambda finding: -finding.share)


def _share(digest: Digest, kind: str, excused_us: float) -> float:
    """Zero unless it deserves a finding."""
    rule, symptom = _RULES[kind], digest.symptoms.get(kind)
    if symptom is None or not digest.steps_us or not rule.applies(digest, symptom):
        return 0
    share = (symptom.lost_us - excused_us * len(digest.steps)) / digest.steps_us
    of_compute = symptom.lost_us / max(digest.device.compute_us, 1) if digest.device else 0
    matters = share >= rule.smallest_share or of_compute >= _SHARE_OF_COMPUTE.get(
        kind, float("inf")
    )
    return share if matters else 0


def _finding(
    kind: str, rule: _Rule, sufferers: list[tuple[float, Digest]], *, name_ranks: bool
) -> Finding:
    worst = max(sufferers, key=lambda pair: pair[0])[1]
    symptom, steps = worst.symptoms[kind], len(worst.steps)
    each_step = symptom.count / steps
    evidence = rule.evidence.format(
        lost=duration_us(symptom.lost_us / steps),
        count=f"{each_step:.0f}" if each_step >= 10 else f"{each_step:.2g}",
        culprits=", ".join(shortened(name, 100) for name in symptom.culprits),
        kernel=duration_us(_median_kernel_us(worst)),
    )
    ranks = [digest.rank for _, digest in sufferers]
    return Finding(
        kind=kind,
        summary=rule.summary + (f" on {named_ranks(ranks)}" if name_ranks else ""),
        evidence=f"On rank {worst.rank}, {evidence}.",
        remedy=rule.remedy,
        share=round(fmean(share for share, _ in sufferers), 4),
        ranks=ranks,
    )


def about_straggler(straggler: Straggler) -> Finding:
    phase = "no known phase" if straggler.phase == "other" else straggler.phase.replace("_", " ")
    last, steps = straggler.steps_last, straggler.steps
    how_often = f"It is last in {last} of {steps} steps. " if steps else ""
    return Finding(
        kind="straggler",
        summary=f"The other ranks wait for rank {straggler.rank}, which is slow in {phase}",
        evidence=(
            f"{how_often}The others wait "
            f"{duration_us(straggler.delay_us)} a step, and it spends "
            f"{duration_us(straggler.phase_delay_us)} more than they do in {phase}."
        ),
        remedy=_STRAGGLER_REMEDIES.get(
            straggler.phase,
            "Check that rank's device for throttling, its host for other load, and whether its "
            "batches are larger.",
        ),
        share=straggler.share,
        ranks=[straggler.rank],
    )
