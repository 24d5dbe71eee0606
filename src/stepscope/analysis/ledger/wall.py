"""Builds the rows of a whole run or window: its steps, and all that comes between them."""

from collections import defaultdict

from stepscope import classify
from stepscope.analysis import significance
from stepscope.analysis.ledger import start_up
from stepscope.analysis.ledger.accounts import FOR_ROLES, LONG_STEPS, UNKNOWN, Account, Accounts
from stepscope.analysis.ledger.table import RUN, WINDOW, Row
from stepscope.analysis.metrics.run_timeline import RunProfile
from stepscope.analysis.model.profile import Profile, total_us
from stepscope.classify import Activity

START_UP, COMPILATION, TRAINING, STALLED = "start-up", "compilation", "training", "stalled"
# A smaller part counts as training, unless it was seen this often: one sample proves little.
_SMALLEST_SHARE, _FEWEST_SAMPLES = 0.005, 20


def pausing_most(accounts: Accounts) -> Profile:
    """Picks the rank that pauses most.

    The other ranks wait for it meanwhile, so its time tells what theirs went to.
    """

    def paused_s(profile: Profile) -> tuple[int, int]:
        rare = [each for each in accounts.all if not each.in_steps and each.is_a_cost]
        samples = [sample for each in rare for sample in each.by_rank.get(profile.rank, ())]
        working = (s for s in samples if s.activity is not Activity.COMMUNICATION)
        return round(20 * total_us(working) / (profile.us or 1)), -profile.rank

    return max(accounts.profiles.values(), key=paused_s)


def rows_of(accounts: Accounts, profile: Profile) -> list[Row]:
    scope, rows, training_us = RUN if isinstance(profile, RunProfile) else WINDOW, [], 0.0
    for account in accounts.all:
        us = total_us(samples := account.by_rank.get(profile.rank, ()))
        is_named = (
            account.call or account.kind in (FOR_ROLES, "recompilation") or not account.in_steps
        )
        is_seen = us >= _SMALLEST_SHARE * profile.us or profile.count_of(samples) >= _FEWEST_SAMPLES
        if is_named and is_seen and us:
            rows.append(_row(account, profile, scope))
        else:
            training_us += us
    rows.append(Row.exact(TRAINING, training_us, share_of=scope))
    return _with_the_rest(rows, profile) if isinstance(profile, RunProfile) else rows


def _row(account: Account, profile: Profile, scope: str) -> Row:
    samples = account.by_rank[profile.rank]
    us, ranks = total_us(samples), [profile.rank]
    ranks += [
        r for r, its in account.by_rank.items() if r != profile.rank and 2 * total_us(its) > us
    ]
    low, high = significance.share_interval(us / profile.us, profile.count)
    row = Row(
        account.kind, account.name, us, low * profile.us, high * profile.us, scope, sorted(ranks)
    )
    row.account, row.count = account, _count(account, profile)
    lacks_the_device = profile.on_a_device and not (
        profile.timeline.device if isinstance(profile, RunProfile) else profile.traced_the_device
    )
    # These two need the device's results, so they cannot run ahead of it.
    if lacks_the_device and account.kind not in ("checkpoint", "evaluation"):
        row.is_unconfirmed, row.low_us = True, 0
    return row


def _count(account: Account, profile: Profile) -> int | None:
    samples, call = account.by_rank[profile.rank], account.call
    if account.in_steps:
        # An evaluation that is too short to make a step long need not come in each.
        is_in_each = call is not None and account.kind != "evaluation"
        return round(profile.steps) + isinstance(profile, RunProfile) if is_in_each else None
    if not account.is_a_cost:
        return None
    if not isinstance(profile, RunProfile):
        return len({sample.step for sample in samples if sample.is_long}) or 1
    frame = (
        call.frame
        if call
        else account.owner.path[-1]
        if account.owner and account.owner.path
        else None
    )
    if frame is None or account.kind == LONG_STEPS:
        blocks = {block for sample in samples if sample.is_long for block in sample.blocks}
        return max(sum(profile.timeline.periods[block].long_steps for block in blocks), 1)
    by_line, counts = bool(call and call.is_inline), defaultdict[object, float](float)
    lines = {each for sample in samples for each in sample.stack if each[:2] == frame[:2]}
    for period in profile.timeline.periods:
        for node, count in (period.line_calls if by_line else period.calls).items():
            for each in profile.timeline.log.stacks[node][-1:]:
                if each in lines if by_line else each[:2] == frame[:2]:
                    counts[each if by_line else classify.function_of(each)] += count
    return max([1, *map(round, counts.values())])


def _with_the_rest(rows: list[Row], profile: RunProfile) -> list[Row]:
    """Adds the start-up, a stall, and the time for which there are no samples."""
    timeline, header = profile.timeline, profile.timeline.header
    starting_us = 1e6 * max(header.first_step_at - header.started, 0)
    stepping_us = 1e6 * max(timeline.periods[-1].end - header.started, 0) - starting_us
    sampled_us = sum(row.us for row in rows)
    # Samples stand for slots, whose ends do not fall on those of the run.
    is_whole = sampled_us > (1 - 10 * _SMALLEST_SHARE) * stepping_us
    factor = max(stepping_us, 0) / (sampled_us or 1) if is_whole else 1
    for row in rows:
        row.us, row.low_us, row.high_us = (factor * us for us in (row.us, row.low_us, row.high_us))
    for part in start_up.of_a_run(profile).parts:
        kind = COMPILATION if part.what == COMPILATION else START_UP
        rows.append(Row.exact(kind, 1e6 * part.seconds, f"{START_UP}: {part.name}", RUN))
    rows.append(Row.exact(UNKNOWN, max(stepping_us - factor * sampled_us, 0), share_of=RUN))
    if timeline.stalled_s:
        rows.append(Row.exact(STALLED, 1e6 * timeline.stalled_s, share_of=RUN))
    return rows


def part_name(row: Row) -> str:
    """Names the part of a run that a row belongs to.

    The rows of the start-up make one part of a run, and so do those of compilation.
    """
    return row.kind if row.kind in (START_UP, COMPILATION) else row.name
