"""What a step does many times, and needs once. The remedy is then that one change."""

from collections.abc import Iterator
from statistics import median

from stepscope import classify
from stepscope.analysis import thresholds
from stepscope.analysis.evidence import Evidence
from stepscope.analysis.ledger.table import Ledger
from stepscope.analysis.metrics.run_timeline import RunTimeline
from stepscope.analysis.model.finding import ITS_TIME, Finding
from stepscope.analysis.rules.rule import Rule, split_off
from stepscope.base.units import counted, size
from stepscope.store.conditions import REOPENED, REOPENED_IN_WORKERS, Gauge

_OF_COLLECTIVES = ("exposed_communication", "small_collectives")
_WRAPPERS = ("torch.nn.parallel.distributed", "torch.distributed.fsdp")
_MAY_READ = ("data_loading", "python_in_model", "slowdown", "user_code")
_NO_SYNC = (
    "Run all but the last backward pass of a step, with its forward pass, under model.no_sync(). "
    "With FSDP2, that is set_requires_gradient_sync(False), and costs memory."
)


class Repeats(Rule):
    kinds = ("exposed_communication",)
    needs = ("run",)

    def find(self, evidence: Evidence, ledger: Ledger) -> Iterator[Finding]:
        """With a trace, other rules measure the communication."""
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
    """Only under such a wrapper is a step's last pass known to reduce the gradients."""
    works = evidence.run.work if evidence.run else []
    if (count := median([work.reductions for work in works] or [0])) < 2:
        return 0
    stacks = (stack for each in evidence.timelines[:1] for stack in each.log.stacks.values())
    return count * any(f.module.startswith(_WRAPPERS) for stack in stacks for f in stack[-1:])


def _is_opened_by(file: Gauge, finding: Finding) -> bool:
    """The file was seen open below the finding's own line, and not merely in the same loop."""
    # A forked worker also has the frames of its parent's loop.
    places = list(map(classify.place, classify.in_the_worker(tuple(file.frames))))
    place, innermost = finding.where[0], classify.where(file.frames)[:1]
    is_its_function = [(p.file, p.function) for p in innermost] == [(place.file, place.function)]
    return place in places or (is_its_function and len(finding.call_path) > 1 and bool(places))


def _with_the_file(finding: Finding, file: Gauge, timeline: RunTimeline | None) -> Finding:
    """To open a file costs little, so it is the reason only where the file is read whole."""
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
