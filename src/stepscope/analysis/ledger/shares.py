"""One rank's step on the host: the clocks give its length, and the samples divide it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from stepscope import classify
from stepscope.analysis import significance, thresholds
from stepscope.analysis.ledger.accounts import FOR_THE_DEVICE, NO_CORE, Account, Accounts
from stepscope.analysis.metrics.owners import grouped
from stepscope.analysis.model.digest import DeviceStep
from stepscope.analysis.model.profile import Sample, may_be_in_an_operator, total_us
from stepscope.analysis.model.spans import Array
from stepscope.analysis.significance import Difference
from stepscope.classify import Activity, Origin, Stack


@dataclass
class Share:
    """Of a step, with any wait for a core."""

    share: float
    # Of that share.
    no_core: float
    # How many samples it was one of, and the share in each block.
    count: float
    by_block: Array


class HostStep:
    def __init__(self, accounts: Accounts, rank: int) -> None:
        self.profile = profile = accounts.profiles[rank]
        self.accounts = [each for each in accounts.all if each.in_steps and rank in each.by_rank]
        self._steps = np.array([block.steps for block in profile.blocks], float)
        self._step_us = np.array([block.step_us for block in profile.blocks], float)
        self._no_core = np.array([block.no_core for block in profile.blocks], float)
        # These have a row for each account, and a column for each block.
        shape = len(self.accounts), len(profile.blocks)
        self._us, self._ordinary_us, self._ready_us = np.zeros((3, *shape))
        for row, account in enumerate(self.accounts):
            for sample in filter(_is_its_own, account.by_rank[rank]):
                for block, share in sample.blocks.items():
                    self._us[row, block] += share * sample.us
                    self._ordinary_us[row, block] += 0 if sample.is_long else share * sample.us
                    self._ready_us[row, block] += share * sample.us if sample.runs else 0

    @cached_property
    def everything(self) -> list[int]:
        return list(range(len(self._steps)))

    def count(self, blocks: Sequence[int]) -> float:
        return self.profile.count * float(self._us[:, blocks].sum()) / (self.profile.us or 1)

    def ordinary_us(self, blocks: Sequence[int]) -> float:
        steps = self._steps[blocks] * (self._step_us[blocks] > 0)
        return float(steps @ self._step_us[blocks] / (steps.sum() or 1))

    def step_us(self, present: Sequence[int]) -> float:
        """Gives an ordinary step of those blocks, with its part of what long steps add."""
        mean_us = float(self._us.sum() / max(self._steps.sum(), 1e-9))
        if not (ordinary_us := self.ordinary_us(present)):
            return mean_us
        # The steps of our own windows are not timed, but one of them may have stalled too.
        is_any_long = self._us.sum() > self._ordinary_us.sum()
        is_any_long |= mean_us > thresholds.STALL * self.ordinary_us(self.everything)
        more_us = max(mean_us - self.ordinary_us(self.everything), 0)
        return ordinary_us + more_us if is_any_long else ordinary_us

    def shares(self, present: Sequence[int]) -> dict[Account, Share]:
        """Measures each account's share of the step.

        An account that is no different in the present blocks is measured in all of them.
        """
        earlier, found = sorted(set(self.everything) - set(present)), {}
        moved = self._moved_most(earlier, present) if earlier and self.count(present) else None
        for row, account in enumerate(self.accounts):
            blocks = self.everything
            if row == moved or (earlier and self.shift(account, earlier, present).is_real):
                blocks = list(present)
            us, whole_us = self._us[row, blocks], self._us[:, blocks].sum(axis=0)
            ready = float(self._ready_us[row, blocks].sum() / (us.sum() or 1))
            # A thread that only waits for its device loses nothing for want of a core.
            ready = 0 if account.kind == FOR_THE_DEVICE else ready
            found[account] = Share(
                float(us.sum() / (whole_us.sum() or 1)),
                1 if account.kind == NO_CORE else ready * self.no_core(present),
                self.count(blocks),
                us[whole_us > 0] / whole_us[whole_us > 0],
            )
        kept = [each for each in found.values() if each.count == self.count(self.everything)]
        changed = sum(each.share for each in found.values()) - sum(each.share for each in kept)
        factor = (1 - changed) / (sum(each.share for each in kept) or 1)
        for each in kept:
            each.share *= factor
        return found

    def _moved_most(self, earlier: Sequence[int], present: Sequence[int]) -> int:
        # The clock has shown that the pace changed, so some account must have.
        old, new = (
            self._us[:, blocks].sum(axis=1)
            / (self._us[:, blocks].sum() or 1)
            * self.ordinary_us(blocks)
            for blocks in (earlier, present)
        )
        return int(np.abs(new - old).argmax())

    def no_core(self, blocks: Sequence[int]) -> float:
        """Returns the share of its ready time in which the thread had no core."""
        ready_us = self._ready_us[:, blocks].sum(axis=0)
        return float(ready_us @ self._no_core[blocks] / (ready_us.sum() or 1))

    def ready(self, blocks: Sequence[int]) -> float:
        return float(self._ready_us[:, blocks].sum() / (self._us[:, blocks].sum() or 1))

    def share(self, account: Account, blocks: Sequence[int]) -> float:
        """Returns the account's share of the ordinary steps."""
        us = self._ordinary_us[:, blocks]
        return float(us[self.accounts.index(account)].sum() / (us.sum() or 1))

    def shift(
        self, account: Account, before: Sequence[int], after: Sequence[int], tries: int = 1
    ) -> Difference:
        """Tests its share of the ordinary steps, which a slower machine leaves as it is."""
        shares = self.share(account, before), self.share(account, after)
        counts = self.count(before), self.count(after)
        if min(counts) < 1:
            return Difference(*shares, None)
        pooled = (shares[0] * counts[0] + shares[1] * counts[1]) / sum(counts)
        variance = pooled * (1 - pooled) * (1 / counts[0] + 1 / counts[1])
        old, new = (self.series(account, blocks) for blocks in (before, after))
        return Difference(*shares, significance.sampled_noise(old, new, variance, tries))

    def series(self, account: Account, blocks: Sequence[int]) -> Array:
        us = self._ordinary_us[:, blocks]
        whole_us = us.sum(axis=0)
        return np.asarray(us[self.accounts.index(account)][whole_us > 0] / whole_us[whole_us > 0])


def _is_its_own(sample: Sample) -> bool:
    # A wait for a rank that pauses is told by that pause.
    return not (sample.is_long and sample.activity is Activity.COMMUNICATION)


Position = tuple[bool, tuple[int, ...]]
_LAST: Position = (True, (2**31,))
# Forward's own kernels take about half as long as backward's, and seldom more than this.
_USUAL_FORWARD, _LONGEST_FORWARD = 0.5, 1.25


class Starvation:
    """How long the device may have starved during some of a run's samples.

    The watch knows for each phase how long the device was still behind the host at its end. The
    rest of the phase, in which it may have idled, is the host's last time before that end. The
    samples have no times, but their lines give their order in the loop, and so tell which of them
    come last.
    """

    def __init__(self, samples: Sequence[Sample], step_end: Stack, device: DeviceStep) -> None:
        # The samples are weighed as time in one step, which is counted from that stack.
        self._device = device
        loop = list(classify.without_ours(step_end))
        while loop and classify.origin(loop[-1]) is Origin.RUNTIME:
            loop.pop()
        self._step_end = tuple(frame.line for frame in loop)
        placed = [
            (self._position(sample.stack), sample)
            for sample in samples
            if sample.activity is not Activity.LOADER
        ]
        self._placed = sorted(placed, key=lambda pair: pair[0])
        by_stack = [(at, classify.activity(sample.stack)) for at, sample in self._placed]
        self._backward = max((at for at, a in by_stack if a is Activity.BACKWARD), default=_LAST)
        in_the_model = (at for at, activity in by_stack if activity is Activity.MODEL)
        self._model = min([*in_the_model, self._backward])
        if not device.us("backward"):  # The whole step is then one phase.
            self._model = self._backward = _LAST

    def during_us(self, samples: Sequence[Sample]) -> float:
        parts = grouped(samples, self._part).items()
        return sum(max(min(total_us(its), self._room_us(part, its)), 0) for part, its in parts)

    def at_most_us(self, samples: Sequence[Sample]) -> float:
        phases = {"before": ("other", "forward")}
        return sum(
            min(total_us(its), self._device.most_idle_us(*phases.get(part, (part,))))
            for part, its in grouped(samples, self._part).items()
        )

    def _position(self, stack: Stack) -> Position:
        # A step begins with the lines that follow the update.
        lines = tuple(frame.line for frame in stack)
        return lines[: len(self._step_end)] <= self._step_end, lines

    def _part(self, sample: Sample) -> str:
        if sample.activity is Activity.LOADER:
            return "data"
        if classify.activity(sample.stack) is Activity.BACKWARD:
            return "backward"
        at = self._position(sample.stack)
        return "before" if at < self._model else "forward" if at < self._backward else "optimizer"

    def _room_us(self, part: str, samples: list[Sample]) -> float:
        at = self._position(max(samples, key=lambda sample: sample.us).stack)
        if part == "before":
            later_us = self._from_the_next_launch_us(at, self._backward)
            return self._device.doubtful_us("other", "forward") - later_us
        if part == "optimizer":
            return self._device.doubtful_us(part) - self._from_the_next_launch_us(at, _LAST)
        if part == "forward":
            return self._in_forward_us(at, is_in_a_module=samples[0].activity is Activity.MODEL)
        return self._device.doubtful_us(part)

    def _between(self, start: Position, end: Position) -> list[Sample]:
        return [sample for at, sample in self._placed if start <= at < end]

    def _from_the_next_launch_us(self, start: Position, end: Position) -> float:
        # From a later line that launches or waits, the rest of the phase is that line's.
        later = (at for at, sample in self._placed if at > start and may_be_in_an_operator(sample))
        first = min(next(later, _LAST), self._model if start < self._model else _LAST)
        return total_us(self._between(first, end))

    def _in_forward_us(self, at: Position, *, is_in_a_module: bool) -> float:
        # No event lies between the model's kernels and the host's work behind them.
        #
        # So only what is clearly more than those kernels could take is counted.
        device, on_the_host = self._device, self._between(self._model, self._backward)
        doubtful_us, busy_us = device.doubtful_us("forward"), device.busy_us["forward"]
        length_us = min(total_us(on_the_host), doubtful_us) + busy_us
        backward_us = device.us("backward")
        later_waits_us = total_us(filter(may_be_in_an_operator, self._between(at, self._backward)))
        is_hidden = not is_in_a_module and busy_us + later_waits_us > backward_us / 4
        if is_hidden or length_us <= _LONGEST_FORWARD * backward_us:
            return 0
        waits_us = total_us(filter(may_be_in_an_operator, on_the_host))
        return length_us - max(busy_us, waits_us, _USUAL_FORWARD * backward_us)
