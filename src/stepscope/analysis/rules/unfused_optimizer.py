from stepscope.analysis.ledger.table import IDLE
from stepscope.analysis.model import vocabulary
from stepscope.analysis.model.digest import Digest, Symptom, micro
from stepscope.analysis.rules.trace_rule import Measurements, TraceRule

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
