"""Operators that are too many, too small, repeated, or slower than they could be."""

import re
from abc import abstractmethod
from collections.abc import Iterator
from itertools import accumulate, compress
from statistics import median

import numpy as np
from msgspec.structs import replace

from stepscope import classify
from stepscope.analysis import thresholds
from stepscope.analysis.advisers.beside_training import FOR_LONG_STEPS, LONG_SUMMARY
from stepscope.analysis.evidence import Evidence
from stepscope.analysis.ledger.accounts import LONG_STEPS
from stepscope.analysis.ledger.table import IDLE, PASSES, Ledger
from stepscope.analysis.metrics import owners
from stepscope.analysis.metrics.run_timeline import RunTimeline
from stepscope.analysis.model import vocabulary
from stepscope.analysis.model.digest import Digest, Symptom, TraceAtSamples, micro
from stepscope.analysis.model.finding import ITS_TIME, Basis, Finding
from stepscope.analysis.model.flops import known_tflops
from stepscope.analysis.model.profile import Profile, Sample, share_in, total_us
from stepscope.analysis.model.spans import Array, Spans
from stepscope.analysis.model.timeline import NOBODY, nearest_ancestor, outermost
from stepscope.analysis.model.trace import Kind
from stepscope.analysis.rules.rule import MOST_CULPRITS, Measurements, Rule, TraceRule, split_off
from stepscope.analysis.trace.operators import CallsOfOneShape
from stepscope.analysis.trace.phases import beside_the_modules, bridged
from stepscope.classify import Activity, Place
from stepscope.store.run_log import REOPENED, REOPENED_IN_WORKERS, Gauge
from stepscope.store.samples import ThreadState
from stepscope.util.wording import counted, size

# Backward passes that fill a whole tensor's gradient, for an operator that read only a part.


_INDEXING = re.compile(
    r"^autograd::engine::evaluate_function: (torch::autograd::)?((Select|Slice)Backward|CopySlices)"
)
_DENSE_EMBEDDING = re.compile(r"^aten::_?embedding_(bag_)?dense_backward")


def _cost(measured: Measurements, pattern: re.Pattern[str]) -> tuple[Array, Spans]:
    """Gives those host events, and the time for which they hold the step up."""
    timeline, device = measured.timeline, measured.device
    named = timeline.trace.named(timeline.host, pattern)
    calls = timeline.host.spans(rows := np.flatnonzero(outermost(timeline.parent, named)))
    if device is None or not len(rows):
        return rows, calls
    is_theirs = np.append(nearest_ancestor(timeline.parent, named), [NOBODY])[timeline.launcher]
    kernels = timeline.device.spans(is_theirs != NOBODY)
    return rows, (kernels & device.binding) | (calls - device.binding)


class IndexingGradients(TraceRule):
    kind = "indexing_gradients"
    part_of = ("launch_bound", "backward", IDLE)
    summary = "Backward fills a full-size gradient for each index into a tensor"
    evidence = "such nodes of backward ({count} a step) take {lost}: {culprits}"
    remedy = (
        "Vectorise the loop that indexes, or take the parts once with unbind() or split(). Index "
        "before a repeat(), or broadcast in its place."
    )

    def measure(self, measured: Measurements) -> Symptom | None:
        timeline, host = measured.timeline, measured.timeline.host
        rows, lost = _cost(measured, _INDEXING)
        if not len(rows):
            return None
        pairs, nodes = timeline.trace.derivatives, host.spans(rows)
        pairs = pairs.take(nodes.holds(pairs.backward))
        forward = timeline.event_at(pairs.forward_track, pairs.forward)
        forward = forward[forward != NOBODY]
        names = measured.calls_named(rows, host.end[rows] - host.start[rows])
        weights = np.ones(len(forward), int)
        places = measured.places_of_calls(forward, weights) if len(forward) else []
        return Symptom(
            micro(timeline.lost(lost)),
            len(rows),
            [name.rpartition(": ")[2] for name in names],
            places or measured.places_in_module(measured.module_of(forward, weights)),
        )


class DenseEmbedding(TraceRule):
    kind = "dense_embedding"
    part_of = ("optimizer", "backward", IDLE)
    summary = "An embedding's whole table gets a gradient and an update in each step"
    evidence = "its dense gradient, and about its part of the update, take {lost} a step"
    remedy = (
        "If a batch uses few of its rows, pass sparse=True to the embedding, with an optimizer "
        "that takes sparse gradients: SparseAdam, SGD or Adagrad."
    )

    def measure(self, measured: Measurements) -> Symptom | None:
        # A table whose gradient takes this much of backward is most of what the update touches.
        rows, gradient = _cost(measured, _DENSE_EMBEDDING)
        lost_ns, phases = measured.timeline.lost(gradient), measured.phases
        if not len(rows) or 3 * lost_ns < phases["backward"].total:
            return None
        return Symptom(micro(lost_ns + phases["optimizer"].total), len(rows), [])


_MANY_UPDATES = 50
_TINY_US = 60
# The optimizers of torch that take `fused`, and those that take only `foreach`.
FUSABLE = {"Adagrad", "Adam", "AdamW", "SGD"}
_FOREACH = {"ASGD", "Adadelta", "Adafactor", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop"}
_FUSED_ON_ASCEND = {"Adadelta", "Adam", "AdamP", "AdamW", "BertAdam", "Lamb", "RMSprop", "SGD"}
FOR_OWN_OPTIMIZERS = (
    "Update the tensors together with the torch._foreach_ operators, or torch.compile its step."
)


class UnfusedOptimizer(TraceRule):
    kind = "unfused_optimizer"
    part_of = ("optimizer", IDLE, "launch_bound")
    summary = "The optimizer updates one tensor at a time"
    evidence = "{culprits} calls {count} operators a step, in {lost}"
    remedy = "Pass fused=True (or foreach=True on an accelerator)."

    def measure(self, measured: Measurements) -> Symptom | None:
        timeline, optimizer = measured.timeline, measured.phases["optimizer"]
        trace, host = timeline.trace, timeline.host
        updates = trace.named(host, vocabulary.OPTIMIZER_STEP)
        calls = host.take(timeline.is_outer_call & timeline.on_training_track)
        calls = calls.take((host.spans(updates) & optimizer).holds(calls.start))
        if not len(calls) or trace.named(calls, vocabulary.FUSED).any():
            return None
        names = {trace.text(n).partition("#")[2].partition(".")[0] for n in host.name[updates]}
        return Symptom(micro(optimizer.total), len(calls), sorted(names))

    def words(self, digest: Digest, symptom: Symptom) -> tuple[str, str]:
        if digest.ascend and symptom.culprits and _FUSED_ON_ASCEND.issuperset(symptom.culprits):
            fused = " and ".join(f"torch_npu.optim.NpuFused{name}" for name in symptom.culprits)
            return self.summary, f"Use {fused} in its place."
        if FUSABLE.issuperset(symptom.culprits):
            return self.summary, self.remedy
        takes_foreach = (FUSABLE | _FOREACH).issuperset(symptom.culprits)
        return self.summary, "Pass foreach=True." if takes_foreach else FOR_OWN_OPTIMIZERS

    def deserves_a_finding(self, digest: Digest, symptom: Symptom, share: float) -> bool:
        if digest.device is None and digest.has_enough_samples:
            return False  # Recording slows small operators most, and the samples are free of that.
        if digest.device is None and symptom.lost_us > _TINY_US * symptom.count:
            return False  # On a CPU, large tensors cost no less when their updates are fused.
        return share >= self.smallest_share and symptom.count >= _MANY_UPDATES * len(digest.steps)


_SWARM = 400
# Stacked layers also run each line several times, but seldom this often.
_CALLS_OF_A_LOOPED_LINE = 25
# A tiny operator spends about half of its time with the GIL, and a real one next to none.
_GIL_SHARE = 0.25
# What fusing leaves of an optimizer's time.
_FUSED = 0.25
_FUSABLE_MODULES = {f"torch.optim.{name.lower()}" for name in FUSABLE}


class TinyOperators(Rule):
    """Swarms of tiny operators, in the model and in the update, by the samples and the trace."""

    kinds = ("small_operators", "unfused_optimizer")
    needs = ("traces",)

    def find(self, evidence: Evidence, ledger: Ledger) -> Iterator[Finding]:
        profiles = evidence.accounts.profiles if evidence.accounts else {}
        profile = next((profiles[rank] for rank in ledger.leads if rank in profiles), None)
        if profile and profile.trace and profile.count >= thresholds.FEWEST_SAMPLES:
            yield from _in_the_model(ledger, profile, profile.trace)
            yield from _in_the_update(ledger, profile, profile.trace)


def _in_the_model(ledger: Ledger, profile: Profile, trace: TraceAtSamples) -> Iterator[Finding]:
    model, calls = profile.doing(Activity.MODEL), trace.tiny_calls.get("forward", 0)
    # Where the trace shows little else, less is proof enough.
    least_gil = _GIL_SHARE / 2 if trace.forward_is_mostly_tiny else _GIL_SHARE
    each_us, pools = ledger.step_us / profile.us, PASSES
    if ledger.sees_the_device:
        each_us, pools = (
            each_us * trace.idle_shares.get("forward", (1, 1))[0],
            ("launch_bound", IDLE),
        )
    for owner in owners.innermost_owners(model, profile):
        its = owner.samples
        may_be_one = share_in(its, ThreadState.NATIVE) > _GIL_SHARE / 2
        if not may_be_one or share_in(its, ThreadState.PYTHON) <= least_gil:
            continue
        forward_us, floor = each_us * owner.us, thresholds.FROM_A_TRACE["small_operators"]
        backward_us = each_us * total_us(profile.doing(Activity.BACKWARD)) - trace.large_backward_us
        us = forward_us + min(max(backward_us, 0), 3 * forward_us)
        is_large = min(us, 2 * forward_us) >= floor * ledger.step_us
        if is_large and _repeats(its, calls, calls * owner.us / total_us(model)):
            found = split_off(
                ledger,
                "small_operators",
                us,
                pools,
                f"A swarm of tiny operators comes from {owner.name}",
                f"It and the backward of tiny operators take {ITS_TIME} a step. The forward pass "
                f"calls {calls:,} of those.",
                "Use a larger batch, or torch.compile that part. If it loops over items, work on "
                "whole tensors.",
                where=owner.where,
            )
            yield replace(found, call_path=owner.call_path)
            return


def _repeats(samples: list[Sample], calls: int, own_calls: float) -> bool:
    # A loop calls many from each of a few lines, however small the model is in all.
    by_line = owners.grouped(samples, lambda sample: sample.stack[-1:]).values()
    sums = accumulate(sorted(map(total_us, by_line), reverse=True), initial=0)
    lines = sum(us < 0.8 * total_us(samples) for us in sums)
    return calls >= _SWARM or own_calls >= _CALLS_OF_A_LOOPED_LINE * lines


def _in_the_update(ledger: Ledger, profile: Profile, trace: TraceAtSamples) -> Iterator[Finding]:
    # On a CPU, updating large tensors one at a time costs no more than fusing them would.
    samples, calls = profile.doing(Activity.OPTIMIZER), trace.tiny_calls.get("optimizer", 0)
    us = (1 - _FUSED) * ledger.us("optimizer")
    if profile.on_a_device or calls < _SWARM or share_in(samples, ThreadState.PYTHON) < _GIL_SHARE:
        return
    if us >= thresholds.FROM_A_TRACE["small_operators"] * ledger.step_us:
        owner = owners.outer_owners(samples, profile)[0]
        owner.is_users = True
        is_fusable = any(
            frame.module in _FUSABLE_MODULES for each in samples for frame in each.stack
        )
        yield split_off(
            ledger,
            UnfusedOptimizer.kind,
            us,
            ("optimizer",),
            UnfusedOptimizer.summary,
            f"It calls {calls:,} tiny operators a step, and fusing them would save {ITS_TIME}.",
            "Pass fused=True to the optimizer." if is_fusable else FOR_OWN_OPTIMIZERS,
            where=owner.where,
        )


_OF_COLLECTIVES = ("exposed_communication", "small_collectives")
_WRAPPERS = ("torch.nn.parallel.distributed", "torch.distributed.fsdp")
_MAY_READ = ("data_loading", "python_in_model", "slowdown", "user_code")
_NO_SYNC = (
    "Run all but the last backward pass of a step, with its forward pass, under model.no_sync(). "
    "With FSDP2, that is set_requires_gradient_sync(False), and costs memory."
)


class Repeats(Rule):
    """What a step does many times, and needs once. The remedy is then that one change."""

    kinds = ("exposed_communication",)
    needs = ("run",)

    def find(self, evidence: Evidence, ledger: Ledger) -> Iterator[Finding]:
        # With a trace, other rules measure the communication.
        if (count := _reductions(evidence)) > 1 and not evidence.traces:
            us = ledger.us("communication") * (1 - 1 / count)
            if us >= thresholds.COST * ledger.step_us > 0:
                said = f"All but the last take {ITS_TIME} a step."
                words = "Training waits for its gradients", said, ""
                yield split_off(ledger, self.kinds[0], us, ("communication",), *words)

    def explain(self, finding: Finding, evidence: Evidence) -> Finding:
        if finding.kind in _OF_COLLECTIVES and (count := _reductions(evidence)) > 1:
            said = f"Each of a step's {count:.0f} like backward passes makes collectives."
            because = f"the same gradients are reduced {count:.0f} times a step"
            return finding.with_more(said, _NO_SYNC, because=because)
        is_placed = finding.where and finding.kind in _MAY_READ
        for timeline in evidence.timelines if is_placed else ():
            for name in (REOPENED, REOPENED_IN_WORKERS):
                gauges = [p.gauges[name] for p in timeline.periods if name in p.gauges]
                if gauges and _is_opened_by(gauges[-1], finding):
                    return _with_the_file(
                        finding, gauges[-1], timeline if name == REOPENED else None
                    )
        return finding


def _reductions(evidence: Evidence) -> float:
    # Only under such a wrapper is a step's last pass known to reduce the gradients.
    works = evidence.run.work if evidence.run else []
    if (count := median([work.reductions for work in works] or [0])) < 2:
        return 0
    stacks = (stack for each in evidence.timelines[:1] for stack in each.log.stacks.values())
    return (
        count
        if any(f.module.startswith(_WRAPPERS) for stack in stacks for f in stack[-1:])
        else 0.0
    )


def _is_opened_by(file: Gauge, finding: Finding) -> bool:
    # The file was seen open below the finding's own line, and not merely in the same loop.
    # A forked worker also has the frames of its parent's loop.
    places = list(map(classify.place, classify.in_the_worker(tuple(file.frames))))
    place, innermost = finding.where[0], classify.where(file.frames)[:1]
    is_its_function = [(p.file, p.function) for p in innermost] == [(place.file, place.function)]
    return place in places or (is_its_function and len(finding.call_path) > 1 and bool(places))


def _with_the_file(finding: Finding, file: Gauge, timeline: RunTimeline | None) -> Finding:
    # To open a file costs little, so it is the reason only where the file is read whole.
    read = sum(period.counts.get("read_bytes", 0) for period in timeline.periods) if timeline else 0
    times = round(read / file.free / max(timeline.steps, 1)) if timeline and file.free else 0
    said = f"The samples saw it open {file.holder} anew {file.used} times"
    if not times:
        return finding.with_more(f"{said}. If it loads that whole each time, load it once.")
    said += (
        f". By the bytes read, a step loads its {size(file.free or 0)} {counted(times, 'time')}."
    )
    because = f"it loads {file.holder} again and again"
    return finding.with_more(said, "Load it once, and keep what it holds.", because=because)


# Products, convolutions and attention that a device runs more slowly than it could.


# A shorter call cannot fill a device, whatever its shapes.
_SHORTEST_NS = 100_000
_FASTEST_DEVICE = 3e6
_FAR_BELOW, _BELOW = 4, 1.5
# Tensor cores load rows in pieces of this many bytes.
_ALIGNMENT = 16
_ELEMENT_BYTES = {"bfloat16": 2, "float16": 2, "float8": 1, "int8": 1}
_ON_TENSOR_CORES = re.compile(r"tf32|tensorop|s1688|xf32", re.IGNORECASE)


class _ArithmeticRule(TraceRule):
    @abstractmethod
    def losses(
        self, groups: list[CallsOfOneShape], peak: float | None
    ) -> Iterator[tuple[CallsOfOneShape, float]]:
        """Gives the calls at fault, with the nanoseconds that each loses. `peak` is in FLOP/ns."""

    def measure(self, measured: Measurements) -> Symptom | None:
        if measured.device is None:
            return None
        tflops = known_tflops(measured.timeline.trace.device_name)
        peak = tflops and 1000 * tflops
        # Eight bits and a causal mask each double it. A faster call has a wrong time.
        possible = 4 * (peak or _FASTEST_DEVICE)
        groups = [g for g in measured.arithmetic.groups if 0 < g.flops_per_ns < possible]
        found = sorted(self.losses(groups, peak), key=lambda loss: -loss[1])
        culprits = [
            f"{calls.name} {calls.shapes} at {calls.flops_per_ns / 1000:.3g} TFLOP/s"
            + "".join(f" (size {size})" for size in compress(calls.cost.sizes, _odd_sizes(calls)))
            for calls, _ in found[:MOST_CULPRITS]
        ]
        count = sum(calls.count for calls, _ in found)
        return Symptom(micro(sum(ns for _, ns in found)), count, culprits)

    def deserves_a_finding(self, digest: Digest, symptom: Symptom, share: float) -> bool:
        # A device that mostly idles gains nothing from faster kernels.
        device = digest.device
        return share >= self.smallest_share and not (device and device.idle_us > device.span_us / 2)


def _least_ns(calls: CallsOfOneShape, groups: list[CallsOfOneShape]) -> float | None:
    """Assumes the best arithmetic that others of its dtype reach, and the best bandwidth of any."""
    peers = [g for g in groups if g is not calls and g.cost.dtype == calls.cost.dtype]
    if not peers:
        return None
    computing = calls.cost.flops / max(peer.flops_per_ns for peer in peers)
    bandwidth = max(group.cost.bytes * group.count / group.ns for group in groups)
    return calls.count * max(computing, calls.cost.bytes / bandwidth if bandwidth else 0)


def _heaviest(groups: list[CallsOfOneShape]) -> list[CallsOfOneShape]:
    return sorted((g for g in groups if g.ns >= g.count * _SHORTEST_NS), key=lambda g: -g.ns)[:100]


def _odd_sizes(calls: CallsOfOneShape) -> list[bool]:
    element = _ELEMENT_BYTES.get(calls.cost.dtype, _ALIGNMENT)
    return [size > _ALIGNMENT and size * element % _ALIGNMENT != 0 for size in calls.cost.sizes]


class SlowOperator(_ArithmeticRule):
    kind = "slow_operator"
    summary = "A heavy operator runs far below what others reach on this device"
    evidence = "at their pace, {culprits} would take {lost} a step less"
    remedy = (
        "Look at its shapes and its memory layout: one large product in place of many thin ones, "
        "channels_last for a convolution, or another attention back end."
    )

    def losses(
        self, groups: list[CallsOfOneShape], peak: float | None
    ) -> Iterator[tuple[CallsOfOneShape, float]]:
        for calls in _heaviest(groups):
            least = None if any(_odd_sizes(calls)) else _least_ns(calls, groups)
            if least is not None and calls.ns > _FAR_BELOW * least:
                yield calls, calls.ns - least


class MisalignedShapes(_ArithmeticRule):
    kind = "misaligned_shapes"
    summary = "Matrix sizes miss the hardware's alignment"
    evidence = "{culprits}: a size is no multiple of 16 bytes, which costs about {lost} a step"
    remedy = "Pad that size, such as the vocabulary or the hidden width, to a multiple of 64."

    def losses(
        self, groups: list[CallsOfOneShape], peak: float | None
    ) -> Iterator[tuple[CallsOfOneShape, float]]:
        aligned = [calls for calls in groups if not any(_odd_sizes(calls))]
        for calls in _heaviest(groups):
            odd = _odd_sizes(calls)
            least = _least_ns(calls, [*aligned, calls]) if any(odd) else None
            near_the_peak = peak is not None and calls.flops_per_ns > peak / 3
            # With nothing to compare: the columns always lie side by side in memory.
            if least is None and any(odd[2:]) and not near_the_peak:
                yield calls, calls.ns / 2
            elif least is not None and calls.ns > _BELOW * least:
                yield calls, calls.ns - least


class Float32Products(_ArithmeticRule):
    kind = "float32_products"
    summary = "Products run in float32, where a lower precision would be faster"
    evidence = "16 bits would save roughly {lost} a step, in {culprits}"
    remedy = (
        "If the model tolerates it, use torch.autocast with bfloat16, or at least "
        'torch.set_float32_matmul_precision("high").'
    )

    def losses(
        self, groups: list[CallsOfOneShape], peak: float | None
    ) -> Iterator[tuple[CallsOfOneShape, float]]:
        for calls in groups:
            if calls.cost.dtype == "float32" and calls.ns >= calls.count * _SHORTEST_NS / 2:
                yield calls, calls.ns * (0.5 if _ON_TENSOR_CORES.search(calls.kernel) else 0.75)


# Kernels that belong to neither the model's passes nor its update, such as a metric's.


class DeviceWork(TraceRule):
    kind = "device_work"
    part_of = ("other", "forward", "data_loading")
    summary = "The device spends its time on work beside training"
    evidence = (
        "kernels ({count} a step) take {lost}, and are launched outside the model's passes and its "
        "update, by {culprits}"
    )
    remedy = (
        "Do that work less often or on less data. Where no line is named, "
        "`stepscope capture DIR --stack` names it."
    )

    def measure(self, measured: Measurements) -> Symptom | None:
        timeline, phases = measured.timeline, measured.host_phases
        trace, host, device = timeline.trace, timeline.host, timeline.device
        if not (measured.device and phases["backward"] and phases["optimizer"]):
            return None
        calls = np.append(timeline.outer_call, [NOBODY])[timeline.launcher]
        # What lies between backward and the optimizer, such as clipping, is part of the update.
        borders = timeline.step_starts | phases["forward"] | phases["data_loading"]
        update = bridged(phases["backward"] | phases["optimizer"], borders)
        ours = (phases["other"] - update).holds(device.launch)
        is_a_layer = np.append(trace.named(host, vocabulary.LAYER), False)[calls]
        ours |= phases["other"].holds(device.launch) & is_a_layer
        before = phases["forward"] | phases["data_loading"]
        ours |= (beside_the_modules(timeline) & before).holds(device.launch)
        ours &= trace.of_kind(device, Kind.COMPUTE, Kind.AI_CPU) & (calls != NOBODY)
        alone_ns = timeline.lost(device.spans(ours) - device.spans(~ours))
        # No step is shorter than the rest of the host's work.
        host_ns = (timeline.in_steps - measured.device.waits - host.spans(calls[ours])).total
        lengths = (device.end - device.start)[ours]
        return Symptom(
            micro(min(alone_ns, timeline.in_true_steps.total - host_ns)),
            int(ours.sum()),
            measured.calls_named(calls[ours], lengths),
            measured.places_of_calls(calls[ours], lengths),
        )

    def deserves_a_finding(self, digest: Digest, symptom: Symptom, share: float) -> bool:
        # A device that mostly idles gains nothing from less work.
        idle_us = sum(step.device.idle_us for step in digest.steps if step.device)
        return share >= self.smallest_share and idle_us < digest.steps_us / 2


class WatchedDeviceWork(Rule):
    """The watch sees such work only between an update and a DataLoader's next batch."""

    kinds = (DeviceWork.kind,)
    needs = ("run",)

    def find(self, evidence: Evidence, ledger: Ledger) -> Iterator[Finding]:
        run = evidence.run.summary if evidence.run and evidence.about == "run" else None
        if run is None or run.device is None or any(each.device for each in evidence.traces):
            return
        lost_us = run.device.us("other") - run.device.most_idle_us("other")
        step_us = run.device.step_us
        if run.device.us("backward") and lost_us >= 2 * thresholds.COST * step_us:
            yield Finding(
                kind=DeviceWork.kind,
                claim="cost",
                summary=DeviceWork.summary,
                evidence=f"Kernels of at least {ITS_TIME} a step are launched after "
                "the update and before the next batch.",
                remedy="Take a capture. It names the function that launches them.",
                share=lost_us / step_us,
                ranks=[run.rank],
                saving_us=lost_us,
                basis=Basis.RUN_SAMPLES,
                part_of=("other",),
            )


class LongOnTheDevice(Rule):
    """Tells the long steps' time that no work of the host's explains."""

    kinds = (LONG_STEPS,)
    needs = ("run",)

    def find(self, evidence: Evidence, ledger: Ledger) -> Iterator[Finding]:
        if (us := ledger.us(LONG_STEPS)) >= 2 * thresholds.COST * ledger.step_us > 0:
            said = f"They add {ITS_TIME} to a mean step on the device, and the host only waits."
            where = _where_the_host_waits(ledger)
            summary = LONG_SUMMARY + "".join(f", and the host waits in {at}" for at in where[:1])
            words = summary, said, FOR_LONG_STEPS
            yield split_off(ledger, LONG_STEPS, us, (LONG_STEPS,), *words, where=where)


def _where_the_host_waits(ledger: Ledger) -> list[Place]:
    if (profile := ledger.profile) is None:
        return []
    long = [sample for sample in profile.samples if sample.is_long]
    waits = [sample for sample in long if sample.activity is Activity.WAITING_FOR_THE_DEVICE]
    largest = owners.owners(waits, profile)[:1]
    return largest[0].where if largest and 2 * largest[0].us > total_us(long) else []
