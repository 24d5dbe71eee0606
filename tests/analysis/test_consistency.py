"""One report never contradicts itself, on any recording and on any sample."""

import functools
import re
from itertools import combinations

import pytest
import traces
from harness import shared_data
from hypothesis import given
from hypothesis import strategies as st
from recordings import NAMES, recording, report_on

from stepscope.analysis import analyse
from stepscope.analysis.ledger.table import Ledger, Row
from stepscope.analysis.model.finding import ITS_TIME, Basis
from stepscope.analysis.report import kinds
from stepscope.report.summary import summary
from stepscope.util.wording import duration_us

SAMPLES = """ascend/kernel_details.csv ascend/trace_view.json ascend-results/db-level0
ascend-results/db-level1 ascend-results/text-level0 ascend-results/text-level1 kineto/alexnet
kineto/cpu-only kineto/diff-control kineto/diff-test kineto/h100-qwen kineto/mi300-resnet
kineto/nanoseconds kineto/no-rank kineto/two-ranks traces/eight-h100 traces/h100-bert
traces/kineto-2021 traces/mi300-modules traces/overlap-after traces/overlap-before"""
COMMUNICATION = ("exposed_communication", "small_collectives", "slow_link")
near = functools.partial(pytest.approx, abs=0.1, rel=1e-6)


def check(report):
    assert {f.kind for f in report.findings} <= kinds() - {*report.not_looked_for}
    timed = [f for f in report.findings if f.share_of]
    assert all(0 <= f.share_low <= f.share <= f.share_high <= 1 and f.share >= 0.02 for f in timed)
    assert all(f.claim == "defect" for f in report.findings if f.share_of is None)
    for first, second in combinations(timed, 2):
        is_one_cause = first.kind == second.kind and first.where[:1] == second.where[:1]
        assert (
            not (is_one_cause and set(first.ranks) & set(second.ranks)) or first.kind == "slowdown"
        )
    check_the_ledger(report)
    check_the_steps(report)
    if (run := report.run) is not None:
        assert sum(part.seconds for part in run.parts) == pytest.approx(run.wall_s, abs=0.02)
        assert all(part.seconds >= 0 for part in run.parts)


def check_the_ledger(report):
    rows, text = report.ledger.rows, summary(report)
    for scope in {row.share_of for row in rows if row.us}:
        assert sum(row.share for row in rows if row.share_of == scope) == pytest.approx(
            1, abs=0.002
        )
    assert sum(row.us for row in rows if row.share_of == "step") == near(report.step_us)
    assert any(row.kind == "unknown" for row in rows) and ITS_TIME not in text
    for finding in (f for f in report.findings if f.share_of and f.kind != "slowdown"):
        figures = finding.share_of, finding.share, finding.share_low, finding.share_high
        row = next(r for r in rows if (r.share_of, r.share, r.share_low, r.share_high) == figures)
        assert finding.share_of != "step" or finding.saving_us == near(row.us)
        assert row.count != 1 or finding.saving_us is None
    said = re.findall(r"(?:Step time|A step takes) (\d[\d.]* \w+)", text)
    assert set(said) == {duration_us(report.step_us)} - {"0 us"}
    if report.throughput:
        rate = report.throughput.samples_per_step / report.throughput.step_us * 1e6
        assert report.throughput.samples_per_s == pytest.approx(rate, rel=0.01)


def check_the_steps(report):
    assert sum(report.phases_us.values()) == near(report.step_us)
    for finding in report.findings if report.about == "traces" else ():
        if finding.kind in COMMUNICATION:
            totals = [each.time_us_per_step for each in report.collectives]
            assert finding.saving_us <= (sum(totals) + 1 if totals else report.step_us)
            waits = [each.wait_us_per_step or 0 for each in report.collectives]
            assert sum(waits) <= 0.9 * sum(totals) or "network" not in finding.remedy
    for digest in report.ranks:
        assert all(sum(s.phases_us.values()) == near(s.duration_us) for s in digest.steps)
        if device := digest.device:
            parts = device.compute_us + device.communication_us + device.memory_us + device.idle_us
            assert parts == near(device.span_us)
            assert sum(device.idle_causes_us.values()) <= device.idle_us + 0.1
        if sampled := digest.sampled:
            for parts in (sampled.activities_us, sampled.states_us):
                assert sum(parts.values()) == pytest.approx(sampled.step_us, abs=2)
        assert all(sum(h.bytes for h in peak.holders) <= peak.peak_bytes for peak in digest.memory)


@pytest.mark.parametrize("name", NAMES)
def test_on_a_recording(name):
    check(report_on(name))
    if recording(name).name == "control" and any(recording(name).parent.glob("*-step*")):
        check(report_on(f"{name}/capture"))


@pytest.mark.parametrize("name", SAMPLES.split())
@pytest.mark.thorough
def test_on_a_sample(name):
    check(analyse(shared_data(name)))


def test_a_peak_is_counted_where_the_trace_has_no_totals(tmp_path):
    events = [traces.step(0, 1000, 500), traces.event("cpu_op", "aten::ones", 1001, 50)]
    for at, size, address in ((1003, 18 << 20, 1), (1004, 1 << 20, 2), (1090, -18 << 20, 1)):
        events += [
            {"ph": "i", "name": "[memory]", "ts": at, "args": {"Bytes": size, "Addr": address}}
        ]
    (digest,) = analyse(traces.write(tmp_path / "trace.json", events)).ranks
    assert digest.memory[0].peak_bytes == digest.steps[0].peak_memory_bytes == 19 << 20


POOLS = st.sampled_from(["forward", "communication", "device_idle"])


@given(st.lists(st.tuples(st.floats(0, 200), st.lists(POOLS, max_size=3)), max_size=6))
def test_no_split_makes_time(splits):
    rows = [Row.exact("forward", 60), Row.exact("communication", 30), Row.exact("device_idle", 10)]
    ledger = Ledger(Basis.TRACE, 100, 1, {}, [0], rows)
    taken = [ledger.take(us, pools) for us, pools in splits]
    assert all(0 <= us <= asked + 1e-9 for us, (asked, _) in zip(taken, splits, strict=True))
    assert sum(taken) + sum(row.us for row in rows) == pytest.approx(100)
