"""One rank's step on the host: the clocks give its length, and the samples divide it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from stepscope.analysis import significance, thresholds
from stepscope.analysis.ledger.accounts import FOR_THE_DEVICE, NO_CORE, Account, Accounts
from stepscope.analysis.model.profile import Sample
from stepscope.analysis.model.spans import Array
from stepscope.analysis.significance import Difference
from stepscope.classify import Activity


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
        """An account that is no different in the present blocks is measured in all of them."""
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
        """The clock has shown that the pace changed, so some account must have."""
        old, new = (
            self._us[:, blocks].sum(axis=1)
            / (self._us[:, blocks].sum() or 1)
            * self.ordinary_us(blocks)
            for blocks in (earlier, present)
        )
        return int(np.abs(new - old).argmax())

    def no_core(self, blocks: Sequence[int]) -> float:
        """Of the time for which the thread was ready to run."""
        ready_us = self._ready_us[:, blocks].sum(axis=0)
        return float(ready_us @ self._no_core[blocks] / (ready_us.sum() or 1))

    def ready(self, blocks: Sequence[int]) -> float:
        return float(self._ready_us[:, blocks].sum() / (self._us[:, blocks].sum() or 1))

    def share(self, account: Account, blocks: Sequence[int]) -> float:
        """Of the ordinary steps."""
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
    """A wait for a rank that pauses is told by that pause."""
    return not (sample.is_long and sample.activity is Activity.COMMUNICATION)
