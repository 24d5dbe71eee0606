"""What makes some steps long and is no pause, such as a wait for data that comes now and then."""

from collections.abc import Iterator, Sequence

from stepscope.analysis.evidence import Evidence
from stepscope.analysis.metrics import owners
from stepscope.analysis.metrics.run_timeline import LONG_STEPS_SHARE, RunTimeline
from stepscope.analysis.model.device_step import DeviceStep
from stepscope.analysis.model.finding import Basis, Finding
from stepscope.analysis.model.run_parts import START_UP, TRAINING
from stepscope.analysis.rules import sample_rule
from stepscope.analysis.rules.rule import Rule
from stepscope.analysis.rules.slowdown import REMEDIES, phase_name
from stepscope.base.units import counted, duration
from stepscope.store.run_log import Kind


class LongSteps(Rule):
    kinds = ("long_steps", "data_loading", "garbage_collection")
    needs = ("run",)

    def find(self, evidence: Evidence, causes: Sequence[Finding]) -> Iterator[Finding]:
        if evidence.run is None or (timeline := evidence.run.timeline) is None:
            return
        count = sum(period.long_steps for period in timeline.periods)
        for samples, lost_s in timeline.long_step_excess:
            owner, activity = owners.outer_owners(samples, timeline)[0], samples[0].activity
            yield Finding(
                kind=activity.phase if activity.phase in self.kinds else "long_steps",
                summary=f"Some steps take far longer than the rest, in {owner.name}",
                evidence=f"In {counted(count, 'long step')}, {phase_name(activity.phase)} took "
                f"{duration(lost_s)} more than usual{owner.inside}"
                f"{sample_rule.doing(owner.samples)}.",
                remedy=REMEDIES.get(activity, "See what those steps do that the others do not."),
                share=round(lost_s / evidence.run.summary.wall_s, 4),
                ranks=[timeline.header.rank],
                where=owner.where,
                saving_us=round(1e6 * lost_s / max(timeline.steps, 1), 1),
                call_path=owner.call_path,
                share_of="run",
                basis=Basis.RUN,
                is_unconfirmed=timeline.lacks_the_device,
            )
        if timeline.device is not None:
            yield from _on_the_device(timeline, timeline.device, count, evidence.run.summary.wall_s)


def _on_the_device(
    timeline: RunTimeline, device: DeviceStep, count: int, wall_s: float
) -> Iterator[Finding]:
    """Tells the long steps' time that no work of the host's explains."""
    lost_s = (sum(period.long_us for period in timeline.periods) - count * device.step_us) / 1e6
    lost_s -= sum(
        s for part, s in timeline.seconds_by_part.items() if part not in (START_UP, TRAINING)
    )
    lost_s -= sum(seconds for _, seconds in timeline.long_step_excess)
    if lost_s >= LONG_STEPS_SHARE * wall_s:
        found = owners.outer_owners(timeline.of_kind(Kind.LONG_STEP), timeline)
        place = "".join(f", mostly in {each.name}" for each in found[:1] if each.where)
        yield Finding(
            kind="long_steps",
            summary="Some steps take far longer than the rest",
            evidence=f"{counted(count, 'long step')} took {duration(lost_s)} more than "
            "usual. The host was "
            f"in native code meanwhile{place}. It may compute there, or only wait for the device.",
            remedy="Capture enough steps to hold a long one. That tells which, and names the code.",
            share=round(lost_s / wall_s, 4),
            ranks=[timeline.header.rank],
            saving_us=round(1e6 * lost_s / max(timeline.steps, 1), 1),
            share_of="run",
            basis=Basis.RUN,
            covers="device_work",
        )
