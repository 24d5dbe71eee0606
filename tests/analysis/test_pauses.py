"""Which calls count as pauses, on run logs written by hand."""

import pytest
from simulated_run import BACKWARD, CALL, LOOP

from stepscope.analysis.ledger import wall
from stepscope.analysis.ledger.accounts import Accounts
from stepscope.analysis.metrics.run_timeline import RunTimeline
from stepscope.store.run_log import COLLECTING, Header, Period, RunLog, SampleKind
from stepscope.store.samples import Frame, ThreadState

COMPILER = Frame(
    "_compile", "/site-packages/torch/_dynamo/convert_frame.py", 1, "torch._dynamo.convert_frame"
)


def own(name, line=1):
    return Frame(name, "/job/train.py", line, "__main__")


MODEL = (CALL, own("Net.forward"))


@pytest.mark.parametrize(
    ("stacks", "kind", "state", "part"),
    [
        (
            [(*LOOP, own("rollout"), CALL, own("Teacher.forward"))],
            SampleKind.ORDINARY_STEP,
            ThreadState.NATIVE,
            "training",
        ),
        (
            [(*LOOP, own("generate_batch"))],
            SampleKind.ORDINARY_STEP,
            ThreadState.BLOCKED,
            "training",
        ),
        (
            [(*LOOP, own("batch_loss"), *MODEL)],
            SampleKind.ORDINARY_STEP,
            ThreadState.NATIVE,
            "training",
        ),
        ([(own("<module>", 95), LOOP[1], CALL)], SampleKind.LONG_STEP, ThreadState.NATIVE, "main"),
        (
            [(LOOP[0], own("main", n)) for n in (60, 61)],
            SampleKind.LONG_STEP,
            ThreadState.NATIVE,
            "main (train.py:60)",
        ),
        ([(*LOOP, COMPILER)], SampleKind.LONG_STEP, COLLECTING, "compilation"),
    ],
)
def test_nine_tenths_of_a_run_go_to(stacks, kind, state, part):
    samples = [(n, kind, state, 90_000_000 // len(stacks)) for n in range(3, 3 + len(stacks))]
    training = [
        (1, SampleKind.ORDINARY_STEP, 2, 7 * 10**6),
        (2, SampleKind.ORDINARY_STEP, 2, 3 * 10**6),
    ]
    period = Period(1000, 1100, 1, 100, 1100, samples=[*training, *samples])
    period.sample_count = 1000
    header = Header(1, 0, 1, "host", 1, "train.py", 1000, 1000, 1000, loop=list(LOOP))
    log = RunLog(header, [period], dict(enumerate([(), BACKWARD, (*LOOP, *MODEL), *stacks])))
    profile = RunTimeline(log).profile
    largest = max(wall.rows_of(Accounts([profile]), profile), key=lambda row: row.us)
    assert largest.name == part and largest.us >= 89e6
