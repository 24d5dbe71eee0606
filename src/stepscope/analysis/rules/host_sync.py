import numpy as np

from stepscope.analysis.ledger.table import IDLE
from stepscope.analysis.model.digest import Digest, Symptom, micro
from stepscope.analysis.model.nesting import NOBODY
from stepscope.analysis.model.spans import Spans
from stepscope.analysis.rules.trace_rule import Measurements, TraceRule


class HostSync(TraceRule):
    kind = "host_sync"
    summary = "Host-device syncs drain the device"
    evidence = (
        "syncs ({count} a step) keep the host from getting ahead, so the device waits {lost} for "
        "launches; most come from {culprits}"
    )
    remedy = (
        "Keep values on the device: avoid .item(), .cpu(), boolean masks and printing in the loop, "
        "and copy from pinned memory with non_blocking=True."
    )

    def measure(self, measured: Measurements) -> Symptom | None:
        """Each sync answers for the device's wait for launches, until the next sync.

        Without the syncs, the host would launch sooner by no more than the time that they took.
        """
        timeline, device = measured.timeline, measured.device
        if device is None:
            return None
        host, causes = timeline.host, device.idle_causes
        rows = np.flatnonzero(device.is_sync & timeline.in_steps.holds(host.start))
        if not len(rows := rows[np.argsort(host.end[rows], kind="stable")]):
            return None
        calls = np.where(timeline.outer_call[rows] == NOBODY, rows, timeline.outer_call[rows])
        ends, took = host.end[rows], host.end[rows] - host.start[rows]
        following = Spans(ends, np.append(ends[1:], max(ends[-1], timeline.steps.end[-1])))
        starved = (
            causes.get("host_sync", Spans.of()) | causes.get("host_busy", Spans.of())
        ).within(following)
        weights = np.minimum(starved, took) + 1
        return Symptom(
            micro(min(starved.sum(), host.spans(calls).total)),
            len(rows),
            measured.calls_named(calls, weights),
            measured.places_of_calls(rows, weights),
            measured.module_of(rows, weights),
        )

    def rows(self, symptom: Symptom) -> tuple[str, ...]:
        """Python in the model would run behind the device's work, but for the model's syncs."""
        return (IDLE, "python_in_model") if symptom.module else (IDLE,)

    def words(self, digest: Digest, symptom: Symptom) -> tuple[str, str]:
        in_trainer = [place.file for place in symptom.where[:1]] == ["transformers/trainer.py"]
        if in_trainer and symptom.culprits[0].startswith("aten::is_nonzero"):
            return self.summary, "Set logging_nan_inf_filter=False, which reads each step's loss."
        return self.summary, self.remedy
