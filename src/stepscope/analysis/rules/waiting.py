"""Each cause of waiting is evened out in a replay, which tells what a step would gain."""

from collections.abc import Iterator
from functools import partial
from statistics import fmean

import numpy as np
from msgspec.structs import replace

from stepscope.analysis import thresholds
from stepscope.analysis.evidence import Evidence
from stepscope.analysis.ledger.table import IDLE, Ledger
from stepscope.analysis.model.calls import RECEIVE, SEND, Column
from stepscope.analysis.model.finding import ITS_TIME, Basis, Finding, Urgency
from stepscope.analysis.model.spans import Array
from stepscope.analysis.ranks import totals
from stepscope.analysis.ranks.matching import JobCalls, Matches, groups_of
from stepscope.analysis.ranks.replay import Balance, OwnWork, Replay
from stepscope.analysis.rules import straggler
from stepscope.analysis.rules.rule import Rule
from stepscope.analysis.rules.straggler import (
    EVEN_OUT,
    MOVE_LAYERS,
    TAKING_TURNS,
    ExposedCommunication,
    holding_up,
    own_cause,
)
from stepscope.util.wording import counted, duration_us, named_ranks, size

_MANY_CALLS, _SMALL_BYTES, _SMALL_NS = 30, 1 << 20, 1_000_000
# The most that a message between hosts is believed to take.
_LATENCY_NS, _NS_A_BYTE = 2_000_000, 100
# With this share of all the work above the usual, it is one rank's fault.
_ONE_RANKS = 0.8
# Of a slow rank whose time another row has. It is still evened out, before the rest is judged.
_TOLD_ELSEWHERE = ""
# By member: a typical peer, its excess in a step, and in how many of how many steps it is slow.
_Late = dict[int, tuple[int, float, int, int]]


class WaitingForRanks(Rule):
    kinds = (
        "straggler",
        "moving_imbalance",
        "pipeline_stage",
        "pipeline_bubble",
        "slow_link",
        "small_collectives",
        ExposedCommunication.kind,
    )
    needs = ("collectives",)

    def find(self, evidence: Evidence, ledger: Ledger) -> list[Finding]:
        assert evidence.collectives is not None
        calls, matches = evidence.collectives.calls, evidence.collectives.matches
        return _Waits(calls, matches, evidence, ledger).findings()


def _joined(moving: Finding, stage: Finding) -> Finding:
    # Both are uneven work, and the replay evens them out together.
    return replace(
        moving,
        evidence=f"{moving.evidence} Of the saving, {duration_us(stage.saving_us)} comes from "
        f"evening out the stages too. {stage.summary}.",
        share=round(moving.share + stage.share, 4),
        saving_us=round((moving.saving_us or 0) + (stage.saving_us or 0), 1),
    )


class _Waits:
    def __init__(
        self, calls: JobCalls, matches: Matches, evidence: Evidence, ledger: Ledger
    ) -> None:
        self.calls, self.matches, self.past, self.ledger = calls, matches, evidence.steps, ledger
        self.cause_on = partial(own_cause, ledger, evidence)
        self.was_late_by_chance = evidence.was_late_by_chance
        self.balance, self.replay = Balance(calls, matches), Replay(calls, matches)
        self.steps = fmean(len(digest.steps) for digest in calls.digests)
        self.step_us = fmean(digest.steps_us / len(digest.steps) for digest in calls.digests)
        self.recorded_ns = self.replay.length_ns(self.balance.work)
        self.waits_ns = totals.waits_ns(calls, matches)
        self._least = (
            thresholds.IMBALANCE if self.steps >= thresholds.MANY_STEPS else thresholds.SLOW_RANK
        )

    def findings(self) -> list[Finding]:
        balance, found = self.balance, []
        late = self._slow_members()
        slow = self._beyond_chance(late)
        work = balance.like_the_others(slow) if slow else balance.work
        after_ns = self.replay.length_ns(work) if slow else self.recorded_ns
        if slow and (
            finding := self._about_slow_ranks(slow, self._share(self.recorded_ns, after_ns))
        ):
            found.append(finding)
        else:
            work, after_ns = balance.work, self.recorded_ns
        even = balance.even_within_roles(work)
        even_ns = self.replay.length_ns(even)
        moving = list(self._about_moving(self._share(after_ns, even_ns)))
        rare = self._slow_now_and_then() if moving and not found else {}
        if (late or rare) and not self._beyond_chance(late | rare):
            # These few steps are not typical, so the figures are those of the many.
            moving = list(straggler.turns_in_the_step_log(self.past))
        elif rare := self._beyond_chance(rare):
            work = balance.like_the_others(rare)
            share = self._share(after_ns, self.replay.length_ns(work))
            found += filter(None, [self._about_slow_ranks(rare, share)])
            moving = [] if found else moving
        found += moving
        if balance.is_a_pipeline and len(balance.roles) > 1:
            ideal = balance.even_between_roles(even)
            ideal_ns = self.replay.length_ns(ideal)
            for stage in self._about_a_stage(even, self._share(even_ns, ideal_ns)):
                if moving and moving[0].share > stage.share:
                    found[found.index(moving[0])] = _joined(moving[0], stage)
                else:
                    found.append(stage)
            found += self._about_the_bubble(ideal, is_alone=not found)
            even, even_ns = ideal, ideal_ns
        found += self._about_transfer(even, even_ns)
        return [finding for finding in found if finding.kind != _TOLD_ELSEWHERE]

    def _share(self, before_ns: float, after_ns: float) -> float:
        return max(before_ns - after_ns, 0) / (self.recorded_ns or 1)

    def _finding(self, kind: str, share: float, ranks: list[int], *words: str) -> Finding:
        summary, evidence, remedy = words
        share = float(share)
        saving_us = round(share * self.step_us, 1)
        return Finding(
            kind=kind,
            claim="regression" if kind == "slow_link" else "cost",
            summary=summary,
            evidence=evidence,
            remedy=remedy,
            share=round(share, 4),
            ranks=sorted(ranks),
            saving_us=saving_us,
            basis=Basis.COLLECTIVES,
            part_of=("communication", IDLE, "other"),
        )

    # One rank.

    def _beyond_chance(self, late: _Late) -> _Late:
        return {
            member: how
            for member, how in late.items()
            if not self.was_late_by_chance(self.calls.ranks[member], how[1])
        }

    def _slow_members(self) -> _Late:
        slow = {}
        for role in self.balance.roles:
            work = self.balance.step_work(role)
            if len(role) < 2 or not work.size:
                continue
            usual = np.sort(work, axis=0)[(len(role) - 1) // 2]
            excess, steps = np.median(work - usual, axis=1), work.shape[1]
            peer = role[int(np.argsort(excess)[(len(role) - 1) // 2])]
            for row in np.flatnonzero(
                (excess > excess.max() / 2) & (excess > 1000 * thresholds.IMBALANCE * self.step_us)
            ):
                often = int((work[row] - usual > excess[row] / 3).sum())
                if often >= (steps if steps <= 3 else 0.75 * steps):
                    slow[role[row]] = peer, float(excess[row]) / 1000, often, steps
        largest = max((each[1] for each in slow.values()), default=0)
        return {member: each for member, each in slow.items() if each[1] > largest / 2}

    def _slow_now_and_then(self) -> _Late:
        """Does what `_slow_members` does, for one rank that has all the long steps."""
        role = max(self.balance.roles, key=len)
        work = self.balance.step_work(role)
        excess = np.maximum(work - np.sort(work, axis=0)[(len(role) - 1) // 2], 0)
        totals, steps = excess.sum(axis=1), work.shape[1]
        if (worst := totals.max()) <= _ONE_RANKS * totals.sum():
            return {}
        row = int(totals.argmax())
        often = int((excess[row] > excess[row].max() / 3).sum())
        return {role[row]: (role[int(totals.argmin())], float(worst) / steps / 1000, often, steps)}

    def _about_slow_ranks(self, slow: _Late, share: float) -> Finding | None:
        calls, worst = self.calls, max(slow, key=lambda member: slow[member][1])
        peer, excess_us, often, steps = slow[worst]
        logged = self.past.straggler if self.past else None
        is_confirmed = logged is not None and logged.rank == calls.ranks[worst]
        last = np.isin(np.append(self.matches.last_member, [-1])[self.matches.of_call], list(slow))
        blame = float(self.waits_ns[last].sum() / max(self.waits_ns.sum(), 1))
        table = totals.by_name(calls, self.matches)
        waiting = sum(each.wait_us_per_step or 0 for each in table)
        waiting /= sum(each.time_us_per_step for each in table) or 1
        # Many ranks and many collectives are evidence too: chance does not put one rank last.
        is_plain = len(calls.ranks) >= 4 * len(slow) and blame > 0.6 and waiting > 0.4
        if share < (thresholds.IMBALANCE if is_confirmed or is_plain else self._least):
            return None
        cause = self.cause_on(calls.ranks[worst], excess_us)
        why = straggler.explain_slow_rank(
            calls.digests[worst], calls.digests[peer], excess_us, cause
        )
        if is_confirmed and self.past:
            sure = f"The step log confirms this over {self.past.count:,} steps."
        elif steps >= thresholds.MANY_STEPS and 2 * often > steps:
            sure = "That many steps rule out chance."
        else:
            sure = f"This is likely but not certain, since it rests on {counted(often, 'step')}."
        ranks = [calls.ranks[member] for member in slow]
        finding = self._finding(
            "straggler",
            share,
            ranks,
            f"The other ranks wait for {named_ranks(ranks)}, "
            + (
                f"which {why.clause}"
                if len(slow) == 1
                else f"of which rank {calls.ranks[worst]} {why.clause}"
            ),
            f"It works {duration_us(excess_us)} a step longer than its peers, in {often} of "
            f"{steps} steps. {waiting:.0%} of the time in collectives is waiting, and "
            f"{blame:.0%} of that is waiting for this rank. {why.evidence} {sure}",
            why.remedy,
        )
        return next(holding_up(finding, cause, self.ledger), replace(finding, kind=_TOLD_ELSEWHERE))

    def _about_moving(self, share: float) -> Iterator[Finding]:
        roles = [work for work in map(self.balance.step_work, self.balance.roles) if len(work) > 1]
        seen = self.steps * len(self.calls.ranks)
        least = (
            thresholds.MOVING_IMBALANCE
            if seen >= 4 * thresholds.MANY_STEPS
            else 2 * thresholds.MOVING_IMBALANCE
        )
        if share < least or not roles or not (work := max(roles, key=np.size)).size:
            return
        slowest = len(set(work.argmax(axis=0)))
        above = np.mean(work.max(axis=0) / work.mean(axis=0)) - 1
        thin = ""
        if work.shape[1] < thresholds.MANY_STEPS:
            thin = f" This rests on {counted(work.shape[1], 'step')}."
        yield self._finding(
            "moving_imbalance",
            share,
            [],
            TAKING_TURNS,
            f"In a step, the slowest of {len(work)} like ranks works {above:.0%} longer than their "
            f"mean, and {slowest} of them take turns at it. Uneven sequence lengths or batch sizes "
            f"do that.{thin}",
            EVEN_OUT,
        )

    # Pipelines.

    def _about_a_stage(self, even: OwnWork, share: float) -> Iterator[Finding]:
        if share < thresholds.IMBALANCE:
            return
        roles, loads = self.balance.roles, self.balance.role_loads(even)
        heavy = int(np.argmax(loads))
        others = fmean(load for stage, load in enumerate(loads) if stage != heavy)
        if loads[heavy] < (1 + self._least) * others:
            return
        ranks, each_us = [self.calls.ranks[member] for member in roles[heavy]], 1000 * self.steps
        finding = self._finding(
            "pipeline_stage",
            share,
            ranks,
            f"Pipeline stage {heavy} ({named_ranks(ranks)}) is heavier than the other stages",
            f"It works {duration_us(loads[heavy] / each_us)} a step, against their "
            f"{duration_us(others / each_us)}.",
            MOVE_LAYERS,
        )
        cause = self.cause_on(ranks[0], (loads[heavy] - others) / each_us)
        yield from holding_up(finding, cause, self.ledger)

    def _about_the_bubble(self, ideal: OwnWork, *, is_alone: bool) -> Iterator[Finding]:
        working_ns = float(ideal.before.sum() + ideal.after.sum()) / len(self.calls.ranks)
        share = self._share(self.replay.length_ns(ideal, 0 * self.replay.transfer), working_ns)
        if share >= thresholds.BUBBLE:
            finding = self._finding(
                "pipeline_bubble",
                share,
                [],
                "The pipeline's stages idle while it fills and drains",
                f"With equal stages, each would idle {ITS_TIME} a step.",
                "Use more micro-batches in a step, or an interleaved schedule.",
            )
            # No schedule removes all of it, so it must not outrank what can be mended.
            yield finding if is_alone else replace(finding, urgency=Urgency.CAN_WAIT)

    # Transfer.

    def _about_transfer(self, even: OwnWork, even_ns: float) -> Iterator[Finding]:
        calls, replay = self.calls, self.replay

        # No more can be saved than the table of the step shows for communication.
        exposed = fmean(digest.mean_us("communication") for digest in calls.digests) / self.step_us

        def saving(transfer: Array) -> float:
            return min(self._share(even_ns, replay.length_ns(even, transfer)), exposed)

        # One call of each match.
        rows = np.zeros(len(replay.transfer), np.int64)
        rows[replay.match] = np.arange(len(calls))
        sizes, on_hosts = calls.column(Column.BYTES)[rows], calls.digests[0].device is None
        # On a host, a message's event lasts until the job asks for it, however early it has come.
        is_a_message = calls.named(SEND, RECEIVE)[rows] & (sizes > 0) & on_hosts
        uncollected = np.maximum(replay.transfer - _LATENCY_NS - _NS_A_BYTE * sizes, 0)
        if (share := saving(uncollected * is_a_message)) < thresholds.IMBALANCE:
            return
        if (link := self._slow_link(rows, sizes)) and (
            gain := saving(link[0])
        ) >= thresholds.IMBALANCE:
            yield self._finding(
                "slow_link",
                gain,
                link[1],
                f"Transfers between {named_ranks(link[1])} are slow",
                f"They take {link[2]:.1f} times as long as the same ones between other ranks.",
                "Check the links between those ranks, and whether they cross nodes or switches.",
            )
            share -= gain
        small = np.where(
            sizes > 0, sizes < _SMALL_BYTES, replay.transfer < _SMALL_NS * (5 if on_hosts else 1)
        )
        count = small[replay.match].sum() / len(calls.ranks) / self.steps
        least = thresholds.FROM_A_TRACE["small_collectives"]
        if (
            count >= _MANY_CALLS
            and not self.balance.is_a_pipeline
            and (gain := saving(replay.transfer * ~small)) >= least
        ):
            yield self._about_small_calls(gain * (1 - 1 / count), count, rows[small], sizes[small])
            share -= gain
        if share >= thresholds.FROM_A_TRACE[ExposedCommunication.kind]:
            longest = calls.names[int(np.bincount(calls.name[rows], replay.transfer).argmax())]
            yield self._about_exposed_calls(share, longest)

    def _about_exposed_calls(self, share: float, longest: str) -> Finding:
        # What the traced ranks spend in a call together may be a wait for ranks with no trace.
        calls, lost = self.calls, ITS_TIME
        waiting = straggler.waiting_by_the_vendor(calls.digests) or 0
        if waiting > straggler.MOSTLY_WAITING:
            return self._finding(
                ExposedCommunication.kind,
                share,
                calls.ranks,
                straggler.WAITING_SUMMARY,
                f"{lost} a step goes to collectives that all these ranks have entered, mostly "
                f"{longest}. By the vendor's analysis, {waiting:.0%} of it is waiting.",
                straggler.WAITING_REMEDY,
            )
        unseen = max((group.size for group in calls.groups), default=0) > len(calls.ranks)
        return self._finding(
            ExposedCommunication.kind,
            share,
            calls.ranks,
            ExposedCommunication.summary,
            f"{lost} a step goes to transfer with no compute beside it, mostly {longest}. That "
            "leaves out the waiting for late ranks"
            + (", but for ranks whose traces are missing." if unseen else "."),
            ExposedCommunication.remedy,
        )

    def _about_small_calls(self, share: float, count: float, rows: Array, sizes: Array) -> Finding:
        calls, exchange = self.calls, self.calls.exchanges[0]
        name = calls.names[int(np.bincount(calls.name[rows]).argmax())]
        caller = str(exchange.where[0]) if exchange.where else exchange.caller
        typical = f", typically of {size(float(np.median(sizes)))}" if sizes.all() else ""
        finding = self._finding(
            "small_collectives",
            share,
            calls.ranks,
            "Many small collectives" + (f" come from {caller}" if caller else ""),
            f"A step has {count:.0f} of them, mostly {name}{typical}, and each costs its latency.",
            "Join the tensors and send them in one call, or reduce metrics less often.",
        )
        return replace(finding, where=exchange.where)

    def _slow_link(self, rows: Array, sizes: Array) -> tuple[Array, list[int], float] | None:
        """Gives the transfers with that link mended, its ranks, and how much slower it is."""
        calls, replay, count = self.calls, self.replay, len(self.matches.size)
        weights = np.random.default_rng(0).integers(1 << 32, size=len(calls.ranks)).astype(float)
        links = np.bincount(replay.match, weights[calls.member])[:count]
        kinds = np.column_stack((calls.name[rows[:count]], sizes[:count], self.matches.size))
        # Sends and receives are one kind.
        kinds[calls.named("send", "recv")[rows[:count]], 0] = -1
        worst: tuple[float, Array, float] | None = None
        for alike in groups_of(np.unique(kinds, axis=0, return_inverse=True)[1].ravel()):
            by_link = [alike[part] for part in groups_of(links[alike]) if len(part) >= 3]
            if len(by_link) < 2 or not sizes[alike[0]]:
                continue
            medians = np.array([np.median(replay.transfer[link]) for link in by_link])
            slow, usual = int(medians.argmax()), float(np.sort(medians)[(len(medians) - 1) // 2])
            lost = (medians[slow] - usual) * len(by_link[slow])
            if medians[slow] > thresholds.SLOW_LINK * usual > 0 and (
                worst is None or lost > worst[0]
            ):
                worst = lost, by_link[slow], float(medians[slow]) / usual
        if worst is None:
            return None
        mended = replay.transfer.copy()
        mended[:count][links == links[worst[1][0]]] /= worst[2]
        members = calls.member[replay.match == worst[1][0]]
        return mended, [calls.ranks[member] for member in members.tolist()], worst[2]
