"""Builds the rows of a mean step, on the critical path, from the best evidence that there is."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from statistics import fmean, median

from stepscope.analysis import significance
from stepscope.analysis.ledger import marks
from stepscope.analysis.ledger.accounts import (
    FOR_ROLES,
    LONG_STEPS,
    NO_CORE,
    UNKNOWN,
    Account,
    Accounts,
)
from stepscope.analysis.ledger.shares import HostStep, Starvation
from stepscope.analysis.ledger.table import COMPUTE, IDLE, Ledger, Row
from stepscope.analysis.metrics import means
from stepscope.analysis.model.digest import PHASES, DeviceStep, Digest
from stepscope.analysis.model.finding import Basis
from stepscope.analysis.model.profile import (
    Profile,
    Sample,
    may_be_in_an_operator,
    may_wait_for_the_device,
    runs_the_model,
    share_in,
    total_us,
)
from stepscope.classify import Activity
from stepscope.store.samples import ThreadState

# A rank leads if it waits for the others at most this share of a step longer than any.
_AS_LITTLE = 0.1
# Of the largest row. The samples would not have missed a phase that takes more in every step.
_MISSED = 0.05
# What the device's timeline leaves room for is itself measured no more exactly than this.
_LEAST_MARGIN = 1.05
_CLOCKS = {
    "data_loading": "data_us",
    "forward": "forward_us",
    "backward": "backward_us",
    "optimizer": "optimizer_us",
    "other": "loop_us",
}


def by_the_clocks(medians: Mapping[int, Mapping[str, int]], slow: Collection[int]) -> Ledger:
    """Builds the ledger from the watch's clocks.

    With no samples, the watch's phases are all that is known.
    """
    by_rank = {rank: phases_by_the_clocks(times) for rank, times in medians.items()}
    leads = [rank for rank in by_rank if rank in slow] or list(by_rank)
    phases = {phase: fmean(by_rank[rank][phase] for rank in leads) for phase in PHASES if leads}
    rows = [Row.exact(phase, us) for phase, us in phases.items()]
    return Ledger(Basis.STEPS, sum(phases.values()), 0, phases, leads, rows, by_rank=by_rank)


def by_the_roles(step_us: float | None) -> Ledger:
    """Builds the ledger of a step, or else of a second, where only the role logs are left."""
    basis, us = (Basis.ROLES, step_us) if step_us else (Basis.CLOCK_SAMPLES, 1e6)
    ledger = Ledger(basis, us, 0, dict.fromkeys(PHASES, 0.0) | {"other": us}, [], [])
    ledger.rows.append(Row.exact(UNKNOWN, us, share_of=ledger.each))
    return ledger


def phases_by_the_clocks(times: Mapping[str, int]) -> dict[str, float]:
    """Medians need not add up, so they are fitted into the step."""
    if "device_forward_us" in times:
        times = {
            **times,
            **{n.removeprefix("device_"): t for n, t in times.items() if "device_" in n},
        }
        times["loop_us"] = times["other_us"]
    found = {phase: times.get(_CLOCKS.get(phase, ""), 0) for phase in PHASES}
    factor = min(times["wall_us"] / (sum(found.values()) or 1), 1)
    fitted = {phase: round(us * factor, 3) for phase, us in found.items()}
    return fitted | {"other": round(fitted["other"] + times["wall_us"] - sum(fitted.values()), 3)}


def by_the_traces(digests: Sequence[Digest], slow: Collection[int]) -> Ledger:
    leads = [digest for digest in digests if digest.rank in slow] or digests
    phases = means.mean_phases(list(digests))
    step_us, idle = sum(phases.values()), Counter[str]()
    for digest in leads:
        steps = [step for step in digest.steps if not step.set_apart]
        for step in filter(lambda each: each.device, steps):
            share = step.device.idle_us / (step.duration_us or 1) if step.device else 0
            its = step.idle_phases_us or {p: share * us for p, us in step.phases_us.items()}
            idle.update({p: us / len(steps) / len(leads) for p, us in its.items()})
    own = means.mean_phases(list(leads))
    factor = step_us / (sum(own.values()) or 1)
    rows = [Row.exact(phase, factor * max(us - idle[phase], 0)) for phase, us in own.items()]
    rows.append(Row.exact(IDLE, max(step_us - sum(row.us for row in rows), 0) if idle else 0))
    ledger = Ledger(
        Basis.TRACE, step_us, len(leads[0].steps), phases, [d.rank for d in leads], rows
    )
    ledger.by_rank = {d.rank: {p: round(d.mean_us(p), 3) for p in PHASES} for d in digests}
    again_us = ledger.take(fmean(d.recomputed_us / len(d.steps) for d in leads), ["backward"])
    rows.append(Row.exact("recomputation", again_us))
    ledger.sees_the_device = any(digest.device for digest in digests)
    return ledger


def by_the_samples(
    accounts: Accounts,
    present: Mapping[int, Sequence[int]],
    slow: Collection[int],
    traced: Ledger | None,
    devices: Mapping[int, DeviceStep],
) -> Ledger:
    """Builds the ledger from stack samples.

    `present` has each rank's blocks at the pace that is asked about.
    """
    hosts = {rank: HostStep(accounts, rank) for rank in accounts.profiles}
    shares = {rank: host.shares(present[rank]) for rank, host in hosts.items()}
    waits = {
        r: sum(s.share for a, s in its.items() if a.kind == "communication")
        for r, its in shares.items()
    }
    leads = [rank for rank in hosts if rank in slow]
    leads = leads or waiting_least(waits)
    step_us = median(hosts[rank].step_us(present[rank]) for rank in leads)
    profile, phases = hosts[leads[0]].profile, dict.fromkeys(PHASES, 0.0)
    ledger = Ledger(profile.basis, step_us, profile.steps, phases, leads, [], accounts=accounts)
    for rank, its in shares.items():
        ledger.host_us[rank] = {account: step_us * each.share for account, each in its.items()}
        ledger.no_core_us[rank] = step_us * sum(each.share * each.no_core for each in its.values())
        ledger.by_rank[rank] = dict.fromkeys(PHASES, 0.0)
        for account, us in ledger.host_us[rank].items():
            ledger.by_rank[rank][account.phase] += us
            phases[account.phase] += us / len(hosts)
    all_samples = sum(hosts[rank].count(hosts[rank].everything) for rank in leads)
    for account in filter(lambda each: each.in_steps and each.kind != NO_CORE, accounts.all):
        own = [shares[rank][account] for rank in leads if account in shares[rank]]
        share = sum(each.share for each in own) / len(leads)
        count = min(all_samples, len(leads) * max((each.count for each in own), default=0))
        low, high = significance.share_interval(
            share, count, own[0].by_block if len(own) == 1 else ()
        )
        on_a_core = 1 - sum(each.share * each.no_core for each in own) / len(leads) / (share or 1)
        times = step_us * share * on_a_core, step_us * low * on_a_core, step_us * high
        ranks = [
            r for r, its in ledger.host_us.items() if its.get(account, 0) > step_us * share / 4
        ]
        ledger.rows.append(Row(account.kind, account.name, *times, ledger.each, ranks, account))
    ledger.rows.append(
        Row.exact(NO_CORE, fmean(ledger.no_core_us[r] for r in leads), "", ledger.each)
    )
    if traced is not None and traced.sees_the_device:
        _on_a_traced_device(ledger, traced)
    elif timed := [rank for rank in leads if rank in devices]:
        host = hosts[timed[0]]
        _on_a_timed_device(
            ledger, host.profile, devices[timed[0]], host.ordinary_us(present[timed[0]])
        )
    elif profile.on_a_device:
        for row in ledger.rows:
            row.is_unconfirmed, row.low_us = True, 0
    elif traced is not None:
        ledger.trace_scale = min(step_us / (traced.step_us or 1), 1)
        _add_short_phases(ledger, traced)
    return ledger


def _add_short_phases(ledger: Ledger, traced: Ledger) -> None:
    # A phase that no sample has met has the trace's time, out of the largest row's.
    largest = max(ledger.rows, key=lambda row: row.us)
    for phase, traced_us in traced.phases_us.items():
        us = min(traced_us * ledger.trace_scale, _MISSED * largest.us)
        # In a trace, "other" has the profiler's own work too.
        if largest.account and not ledger.phases_us[phase] and us and phase != "other":
            largest.take(us)
            ledger.rows.append(Row.exact(phase, us))
            for phases in (ledger.phases_us, *ledger.by_rank.values()):
                moved_us = min(us, phases[largest.account.phase])
                phases[phase] += moved_us
                phases[largest.account.phase] -= moved_us


def waiting_least(shares: Mapping[int, float]) -> list[int]:
    return [rank for rank, share in shares.items() if share <= min(shares.values()) + _AS_LITTLE]


def only_waits(samples: Sequence[Sample]) -> bool:
    """Tells whether the samples may only wait for the device.

    The host waits for a device in any operator, and in backward for the thread that does.
    """
    return may_wait_for_the_device(samples) or samples[0].activity is Activity.BACKWARD


def _has_kernels(account: Account) -> bool:
    # Such a call waits for its own results, so all of its time is on the critical path.
    return account.call is not None and runs_the_model(account.samples)


def _on_a_traced_device(ledger: Ledger, traced: Ledger) -> None:
    # The kernels take as long in any step. The profiler has only added to the device's idling.
    hosts, ledger.rows = ledger.rows, traced.rows
    busy_us = traced.step_us - traced.us(IDLE)
    ledger.step_us, ledger.sees_the_device = max(ledger.step_us, _launched_us(ledger)), True
    for row in ledger.rows:
        us = row.us * min(ledger.step_us / (busy_us or 1), 1)
        row.us = row.low_us = row.high_us = (
            max(ledger.step_us - busy_us, 0) if row.kind == IDLE else us
        )
    factor = ledger.step_us / (traced.step_us or 1)
    ledger.phases_us = {phase: us * factor for phase, us in traced.phases_us.items()}
    ledger.by_rank = {
        r: {p: us * factor for p, us in its.items()} for r, its in traced.by_rank.items()
    }
    assert ledger.accounts is not None
    for row in sorted(hosts, key=lambda each: (each.account is None, -each.us)):
        if (account := row.account) is None:
            _move(ledger, row, row.us, row.us, [IDLE])
        elif _has_kernels(account):
            _move(ledger, row, row.us, row.high_us, [IDLE, *COMPUTE[::-1]])
        elif account.is_a_cost or account.kind in (FOR_ROLES, "anomaly_detection"):
            leads = [rank for rank in ledger.leads if rank in account.by_rank]
            idle = [_idle_share(ledger.accounts.profiles[r], account.by_rank[r]) for r in leads]
            _move(ledger, row, row.us * fmean(idle or [0]), row.high_us, [IDLE])


def _launched_us(ledger: Ledger) -> float:
    trace = ledger.profile.trace if ledger.profile else None
    return (trace and trace.device_busy_us) or 0


def _idle_share(profile: Profile, samples: Sequence[Sample]) -> float:
    if (trace := profile.trace) is None or not samples:
        return 0
    priors = trace.idle_shares.get(samples[0].activity.phase) or trace.idle_shares.get("other")
    prior = (priors or (1, 1))[share_in(samples, ThreadState.NATIVE) < 0.5]
    return marks.share_at(samples, trace.device_idle_ns, prior)


def _on_a_timed_device(
    ledger: Ledger, profile: Profile, device: DeviceStep, ordinary_us: float
) -> None:
    # Between two events, the device may have idled or run kernels that the host waited for.
    hosts, long_us = ledger.rows, max(ledger.step_us - ordinary_us, 0)
    doubtful = device.most_idle_us() / (device.doubtful_us(*device.phases_us) or 1)
    names = {phase: phase.replace("data", "data_loading") for phase in device.phases_us}
    ledger.rows = [
        Row.exact(name, device.us(phase) - doubtful * device.doubtful_us(phase))
        for phase, name in names.items()
    ]
    ledger.rows.append(Row.exact(UNKNOWN, device.most_idle_us()))
    ledger.rows.append(Row.exact(LONG_STEPS, long_us))
    ledger.step_us, ledger.sees_the_device = device.step_us + long_us, True
    ledger.phases_us = dict.fromkeys(PHASES, 0.0) | {n: device.us(p) for p, n in names.items()}
    ledger.phases_us["other"] += long_us
    weighed = {
        account: [
            replace(sample, us=sample.us * us / (total_us(its) or 1))
            for its in [account.by_rank[profile.rank]]
            for sample in its
        ]
        for account, us in ledger.host_us[profile.rank].items()
    }
    ordinary = [sample for its in weighed.values() for sample in its if not sample.is_long]
    starvation = Starvation(ordinary, tuple(profile.stored.loop), device)
    for row in sorted(hosts, key=lambda each: (each.account is None, -each.us)):
        if (account := row.account) is None:
            _move(ledger, row, row.us, row.us, [UNKNOWN])
        elif _has_kernels(account):
            _move(ledger, row, row.us, row.high_us, [LONG_STEPS, UNKNOWN, *COMPUTE[::-1]])
        elif (account.is_a_cost or account.kind == FOR_ROLES) and (its := weighed.get(account)):
            is_a_loader = account.phase == "data_loading"
            working = [each for each in its if is_a_loader or not may_be_in_an_operator(each)]
            usual, long_us = (
                [s for s in working if not s.is_long],
                total_us(s for s in working if s.is_long),
            )
            most_us = (starvation.at_most_us(its) + long_us) * row.high_us / (row.us or 1)
            _move(
                ledger, row, starvation.during_us(usual) + long_us, most_us, [UNKNOWN, LONG_STEPS]
            )


def _move(ledger: Ledger, row: Row, exposed_us: float, most_us: float, pools: list[str]) -> None:
    """Puts the exposed part of a host's row into the device's step."""
    exposed_us = ledger.take(exposed_us, pools)
    low_us = max(exposed_us - (row.us - row.low_us), 0) if row.account else exposed_us
    high_us = max(min(most_us, exposed_us + ledger.us(*pools)), exposed_us * _LEAST_MARGIN)
    if exposed_us > 0:
        ledger.rows.append(replace(row, us=exposed_us, low_us=low_us, high_us=high_us))
